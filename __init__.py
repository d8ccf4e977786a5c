"""ComfyUI entry point."""
