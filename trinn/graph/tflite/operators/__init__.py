"""One small function per TFLite operator. Importing this package registers them all."""

from trinn.graph.tflite.operators import (  # noqa: F401
    activations,
    algebra,
    arithmetic,
    bits,
    control,
    detection,
    indexing,
    lstm,
    movement,
    recurrent,
    resizing,
    sampling,
    scattering,
    selection,
    shapes,
    slicing,
    spectra,
    windows,
)
