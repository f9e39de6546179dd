"""`make test` starts each notebook with this, so that a panel tries one seed rather than three."""


def _try_one_seed():
    import embkit.lab

    panel = embkit.lab.panel

    def with_one_seed(fn, /, **controls):
        return panel(fn, **controls | ({"seeds": 1} if "seeds" in controls else {}))

    embkit.lab.panel = with_one_seed


_try_one_seed()
