"""Reading the folders that real DeepSpeed wrote, without DeepSpeed and in one process."""
