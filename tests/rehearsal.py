"""`make test` starts each notebook with this. All cells run, on fewer seeds, ranks and samples."""


def _rehearse():
    import embkit.datasets
    import embkit.lab

    panel, synthetic = embkit.lab.panel, embkit.datasets.synthetic
    least = {"seeds": 1, "epochs": 1, "ranks": 2, "most_ranks": 2}

    def smaller_panel(fn, /, **controls):
        return panel(fn, **{name: least.get(name, each) for name, each in controls.items()})

    def fewer_samples(num_samples, *arguments, **options):
        return synthetic(min(num_samples, 200_000), *arguments, **options)

    embkit.lab.panel, embkit.datasets.synthetic = smaller_panel, fewer_samples


_rehearse()
