"""The only code that knows ComfyUI. It imports ComfyUI where it uses it, so the nodes list without one."""
