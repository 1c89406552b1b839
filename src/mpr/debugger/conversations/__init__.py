"""Recorded turns and logs: their list, each as a chat, and the review of rules on them."""
