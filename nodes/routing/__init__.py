"""ComfyUI's attention hook, the life of a run, and which call goes where."""
