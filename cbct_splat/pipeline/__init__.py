"""The stages of a reconstruction, put together."""
