"""What tests and benchmarks ask of vLLM's workers."""


class Extension:
    def bytes_from_the_host(self):
        from switching import host_work

        return host_work()["staged"]

    def first_of(self, name):
        return self.get_model().get_parameter(name).flatten()[0].item()
