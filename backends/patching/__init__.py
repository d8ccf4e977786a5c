"""What `apply` needs: a torch module or a diffusers pipeline as a host of the backends."""
