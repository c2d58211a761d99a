"""Chats that give an assistant a name and a maker. The quick start trains on them."""
