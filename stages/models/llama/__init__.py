"""Runs GGUF files in the user's own llama.cpp: through its library, or through its llama-server."""
