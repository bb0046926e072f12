"""Dataset readers, order, augmentation and batching. Internal."""
