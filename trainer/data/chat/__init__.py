"""Renders chats, and finds the tokens that are trained on."""
