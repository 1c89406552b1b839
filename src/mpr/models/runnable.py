# MOVED
from mpr.models.chat import bind_model as bind_model
