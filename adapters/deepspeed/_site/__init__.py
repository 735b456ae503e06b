"""The folder that `install` puts on the path, as DeepSpeed would lie in site-packages."""
