"""BANANAS's five predictors, trained as one batch."""

import math

import torch
from torch import Tensor

MEMBERS, LAYERS, WIDTH, BATCH_SIZE = 5, 20, 32, 32
LEARNING_RATE, BETAS, PENALTY = 1e-3, (0.9, 0.99), 0.2


class Ensemble:
    """Five ReLU networks of 20 layers, under absolute error and an L1 penalty on the output weights.

    A run takes 200,000 steps on matrices so small that autograd's bookkeeping would be most of the time.
    So the gradient is written out, over one flat tensor of weights; a test holds it to autograd's.
    """

    def __init__(self, features: int, generator: torch.Generator) -> None:
        self.shapes = [
            (MEMBERS, features, WIDTH),
            (LAYERS - 1, MEMBERS, WIDTH, WIDTH),
            (MEMBERS, WIDTH, 1),
            (LAYERS, MEMBERS, 1, WIDTH),
            (MEMBERS, 1, 1),
        ]
        self.weights = torch.zeros(sum(map(math.prod, self.shapes)))
        self.weights.grad = torch.zeros_like(self.weights)
        self._gradients = self.parts(self.weights.grad)
        self.first, hidden, self.last, biases, self.last_bias = self.parts(self.weights)
        for matrices in (self.first, hidden, self.last):
            bound = math.sqrt(6 / sum(matrices.shape[-2:]))  # Xavier's, as in the authors' code.
            matrices.uniform_(-bound, bound, generator=generator)
        self._layers = list(zip(biases, [self.first, *hidden], strict=True))
        self._transposed = hidden.mT.unbind()
        self._buffers: dict[int, tuple[Tensor, Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]] = {}

    def parts(self, flat: Tensor) -> list[Tensor]:
        """The first, hidden and last weights, then the hidden and last biases."""
        pieces = flat.split([math.prod(shape) for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def _forward(self, x: Tensor) -> Tensor:
        if (count := x.shape[1]) not in self._buffers:
            outputs, errors = torch.empty(2, LAYERS, MEMBERS, count, WIDTH)
            self._buffers[count] = outputs, errors, outputs.unbind(), errors.unbind()
        for (bias, matrix), output in zip(self._layers, self._buffers[count][2], strict=True):
            x = torch.baddbmm(bias, x, matrix, out=output).relu_()
        return torch.baddbmm(self.last_bias, x, self.last)[..., 0]

    def predict(self, features: Tensor) -> Tensor:
        """Each member's predictions, of shape (members, networks), for `features` of (networks, features)."""
        return self._forward(features.expand(MEMBERS, -1, -1))

    def backward(self, x: Tensor, targets: Tensor) -> None:
        """Fill `weights.grad`. Each member has its own batch, so `x` is (members, batch, features)."""
        loss_gradient = (self._forward(x) - targets).sign_().div_(x.shape[1])[..., None]
        outputs, errors, each_output, each_error = self._buffers[x.shape[1]]
        error, through_relu = loss_gradient * self.last.mT, torch.ops.aten.threshold_backward.grad_input
        for layer in reversed(range(LAYERS)):
            through_relu(error, each_output[layer], 0, grad_input=each_error[layer])
            if layer:
                torch.bmm(each_error[layer], self._transposed[layer - 1], out=error)
        first, hidden, last, biases, last_bias = self._gradients
        torch.bmm(x.mT, each_error[0], out=first)
        torch.bmm(outputs[:-1].flatten(0, 1).mT, errors[1:].flatten(0, 1), out=hidden.flatten(0, 1))
        torch.baddbmm(self.last.sign(), each_output[-1].mT, loss_gradient, beta=PENALTY, out=last)
        torch.sum(errors, 2, keepdim=True, out=biases)
        torch.sum(loss_gradient, 1, keepdim=True, out=last_bias)

    def fit(self, features: Tensor, targets: Tensor, epochs: int, generator: torch.Generator) -> None:
        optimizer = torch.optim.Adam([self.weights], LEARNING_RATE, BETAS, fused=True)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # More threads are no faster here, and would change the rounding.
        try:
            for _ in range(epochs):
                order = torch.rand(MEMBERS, len(features), generator=generator).argsort(1)
                batches = (values[order].split(BATCH_SIZE, 1) for values in (features, targets))
                for x, y in zip(*batches, strict=True):
                    self.backward(x, y)
                    optimizer.step()
        finally:
            torch.set_num_threads(threads)
