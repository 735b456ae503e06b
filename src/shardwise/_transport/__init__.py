"""Moving tensors between ranks. The optimizer calls torch.distributed only through here."""
