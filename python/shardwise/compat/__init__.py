"""DeepSpeed-Inference's interface, as a front on the engine. All of it needs PyTorch."""
