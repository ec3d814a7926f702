"""Reads files as records, and records as texts, chats or tokens."""
