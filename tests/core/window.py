"""One optimizer step's ragged, packed tokens, and the oracle's balance gradient on them."""

import torch

from tests import oracle
from tests.core.reference import SHAPE, randn, select, wide_weights

SEQUENCES, LENGTH = 2, 12


class Window:
    """Tensors are [replicas, microbatches, sequences, length, ...]. A shard holds a part of each sequence."""

    def __init__(self, replicas=1, microbatches=1, shards=1, seed=0):
        shape = (replicas, microbatches, SEQUENCES, LENGTH)
        # The offset gives each microbatch favourites of its own, so that the scopes differ.
        self.x = randn(*shape, SHAPE["hidden_size"], seed=seed) + randn(*shape[:2], 1, 1, SHAPE["hidden_size"], seed=7)
        self.padding = randn(*shape, seed=seed + 1) > 0.7
        self.documents = (randn(*shape, seed=seed + 2) > 0.8).cumsum(-1)
        if replicas * microbatches > 2:
            self.padding[-1, 0] = True
        if shards > 1:
            self.padding[0, -1, :, : LENGTH // shards] = True
        replica, microbatch, sequence, place = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        self.numbers = sequence * LENGTH + self.documents  # unique within a microbatch
        fields = replica, place * shards // LENGTH, microbatch, self.numbers, ~self.padding
        self.places = oracle.Places(*(field.flatten() for field in fields))
        self.microbatches = microbatches

    def forward(self, model, microbatch, replica=0, x=None):
        x = self.x[replica, microbatch] if x is None else x
        at = replica, microbatch
        return model(x, padding_mask=self.padding[at], document_ids=self.documents[at])

    def expected(self, layer, coefficients, loss_tokens=None):
        """The router's gradient, each term's unscaled value, and the requested counts."""
        weights, x = wide_weights(layer), self.x.double().flatten(0, -2)
        routes = select(layer.config, weights, x)
        losses = {
            term: oracle.z_objective(x @ weights["router.weight"].T, self.places, loss_tokens)
            if term == "z"
            else oracle.balance_objective(term, routes.scores, routes.experts, self.places, loss_tokens)
            for term in coefficients
        }
        sum(coefficients[term] * loss for term, loss in losses.items()).backward()
        requested = oracle.counts(routes.experts, layer.config.num_experts, self.places.valid)
        return weights["router.weight"].grad, losses, requested

    def drive(self, step, model, replica=0, run=lambda function, x: function(x), **begin):
        """Begin a step and run its microbatches, with a task loss of zero."""
        step.begin(self.microbatches, **begin)
        if step.needs_prepass:
            with step.prepass():
                for index in range(self.microbatches):
                    self.forward(model, index, replica)
        for index in range(self.microbatches):
            x = self.x[replica, index].clone().requires_grad_()
            (0 * run(lambda x, index=index: self.forward(model, index, replica, x), x).sum()).backward()
