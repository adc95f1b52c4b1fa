"""The errors that eachgrad raises."""


class EachgradError(RuntimeError):
    """eachgrad cannot do this exactly. The message gives the place, the reason and the remedy."""


class InvalidArgument(EachgradError, ValueError):
    """An argument has the wrong type, shape, name or value."""


class SamplesInteract(EachgradError):
    """One record affects another's loss or gradient, so clipping would bound nothing."""


class NotSeparable(EachgradError):
    """A sample's NaN or inf cannot be kept from the others in one batch; each alone would work."""
