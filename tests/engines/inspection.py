"""What tests and benchmarks ask of vLLM's workers."""


class Extension:
    def bytes_from_the_host(self):
        import simulated_gpu

        return simulated_gpu.count("bytes_to_gpu")

    def load_directly(self, path, without=None):
        """As a framework with a transport of its own does."""
        import safetensors.torch

        state = safetensors.torch.load_file(path)
        self.get_model().load_weights((name, x) for name, x in state.items() if name != without)

    def first_of(self, name):
        return self.get_model().get_parameter(name).flatten()[0].item()
