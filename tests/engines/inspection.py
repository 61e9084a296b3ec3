"""What tests ask of vLLM's workers."""


class Extension:
    def bytes_from_the_host(self):
        import simulated_gpu

        return simulated_gpu.count("bytes_to_gpu")

    def sums_of_the_draft(self):
        drafter = getattr(self.model_runner, "drafter", None) or self.model_runner.speculator
        return [parameter.double().sum().item() for parameter in drafter.model.parameters()]

    def load_directly(self, path, without=None):
        """As a framework with a transport of its own does."""
        import safetensors.torch

        state = safetensors.torch.load_file(path)
        self.get_model().load_weights((name, x) for name, x in state.items() if name != without)

    def publish_on_the_gpu(self, seed):
        """As a trainer's rank on this GPU does."""
        import torch
        from engine_setup import small_model

        from commpool.torch import publish

        with torch.random.fork_rng(devices=[self.device]):
            publish("policy", small_model(seed).state_dict(), version=seed, device=self.device)

    def unpublish_from_the_gpu(self):
        from commpool.torch import unpublish

        unpublish("policy", device=self.device)
