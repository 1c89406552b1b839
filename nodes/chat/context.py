# MOVED
from mpr.nodes.chat.state import ChatContext as ChatContext
