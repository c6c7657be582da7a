"""One small function per TFLite operator. Importing this package registers them all."""

from trinn.graph.tflite.operators import (  # noqa: F401
    activations,
    algebra,
    arithmetic,
    control,
    indexing,
    movement,
    recurrent,
    resizing,
    shapes,
    slicing,
    windows,
)
