"""Train the model of `trinn demo` and write it into the package. Needs torch; takes 90 s on one core.

The network is convolutions and nothing else, so that the demo's first run has few kernels to compile.
"""

import numpy as np
import torch
from torch import nn

from trinn.cli import shapes

STEPS = 2400
BATCH = 48
PEAK_LEARNING_RATE = 6e-3


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def classifier() -> nn.Module:
    return nn.Sequential(
        block(3, 16, stride=2),
        block(16, 32, stride=1),
        block(32, 32, stride=2),
        block(32, 48, stride=2),
        block(48, 64, stride=2),
        nn.Conv2d(64, len(shapes.LABELS), shapes.SIZE // 16),
        nn.Flatten(),
    )


def examples(count: int, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    pictures, labels = shapes.generate(count, rng)
    return torch.from_numpy(pictures), torch.from_numpy(labels)


def train(network: nn.Module) -> None:
    """Every batch is newly generated, so there is nothing to overfit."""
    rng = np.random.default_rng(shapes.TRAINING_SEED)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_LEARNING_RATE, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        pictures, labels = examples(BATCH, rng)
        loss = nn.functional.cross_entropy(network(pictures), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def accuracy(network: nn.Module) -> float:
    pictures, labels = examples(2000, np.random.default_rng(shapes.VALIDATION_SEED))
    with torch.no_grad():
        return float((network(pictures).argmax(1) == labels).float().mean())


def export(network: nn.Module) -> None:
    torch.onnx.export(
        network,
        (torch.zeros(1, 3, shapes.SIZE, shapes.SIZE),),
        shapes.MODEL,
        input_names=["picture"],
        output_names=["scores"],
        dynamic_axes={"picture": {0: "batch"}, "scores": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # sums then have one order, and a run can be repeated
    network = classifier()
    train(network)
    network.eval()
    export(network)
    print(f"{accuracy(network):.1%} right on unseen pictures; {shapes.MODEL.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
