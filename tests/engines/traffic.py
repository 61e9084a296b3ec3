"""Lets a test ask vLLM's workers what the simulated driver has seen."""


class Extension:
    def bytes_from_the_host(self):
        from switching import host_work

        return host_work()["staged"]
