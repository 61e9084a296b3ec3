"""What tests and benchmarks ask of vLLM's workers."""


class Extension:
    def bytes_from_the_host(self):
        import simulated_gpu

        return simulated_gpu.count("bytes_to_gpu")

    def first_of(self, name):
        return self.get_model().get_parameter(name).flatten()[0].item()
