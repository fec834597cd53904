"""The DDP hook."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from moekit.bench.collectives.training import fit
from moekit.kernels import compression_hook
from moekit.kernels.collectives import planning
from tests.collectives import known_gradient
from tests.collectives.rank_work import exact_sum, relative_error


def test_training_converges_as_it_does_uncompressed(ranks):
    exact = ranks.run(fit, None, "cpu", 100, size=2)[0].losses
    assert exact[-1] < exact[0] / 20
    for format in ("int8", "mxfp8"):
        first, second = ranks.run(fit, {"format": format}, "cpu", 100, size=2)
        assert first.checksum == second.checksum
        assert first.losses != exact and first.losses == pytest.approx(exact, rel=0.02)


def test_error_feedback_takes_the_drift_out_of_training(ranks):
    exact, with_it, without = (
        ranks.run(fit, hook, "cpu", 60, size=2)[0].drifts[-1]
        for hook in (None, {}, {"error_feedback": False})
    )
    assert 100 * exact < with_it < without / 10


def _train_an_embedding(group, hooked):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Embedding(9, 8, sparse=True), torch.nn.Linear(8, 1))
    model, rank = DistributedDataParallel(network, process_group=group), dist.get_rank(group)
    if hooked:
        model.register_comm_hook(*compression_hook(group=group))
    for _ in range(3):
        model.zero_grad()
        model(torch.tensor([rank, 4, 4, 5 + rank])).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_sparse_gradient_is_averaged_as_ddp_does_it(ranks):
    stock = ranks.run(_train_an_embedding, False, size=2)[0]
    for sparse, dense, _ in ranks.run(_train_an_embedding, True, size=2):
        assert sparse.is_sparse and torch.equal(sparse.to_dense(), stock[0].to_dense())
        assert relative_error(dense, stock[1].numpy()) < 0.012


def _join_early(group):
    model = DistributedDataParallel(torch.nn.Linear(128, 1, bias=False), process_group=group)
    model.register_comm_hook(*compression_hook(group=group))
    with model.join():
        for _ in range(3 * dist.get_rank(group)):
            model.zero_grad()
            model(torch.ones(128)).backward()
    return model.module.weight.grad


def test_a_rank_with_no_batches_joins(ranks):
    torch.testing.assert_close(ranks.run(_join_early, size=2)[1], torch.full((1, 128), 0.5))


def _gradients(group, algorithm, *arguments):
    def forced(plan, count, size, device_type, _, result_bytes):
        return plan(count, size, device_type, algorithm, result_bytes)

    with mock.patch.object(planning, "plan", functools.partial(forced, planning.plan)):
        return known_gradient.gradients(group, *arguments)


@pytest.mark.parametrize("algorithm", ["gather", "slices"])
def test_error_feedback_keeps_errors_from_adding_up(ranks, algorithm):
    steps, mean = 16, (exact_sum(3, sum(known_gradient.SIZES)) / 3).numpy()

    def drift(feedback):
        hook = {"format": "fp8", "error_feedback": feedback}
        history = ranks.run(_gradients, algorithm, hook, steps, size=3)[0]
        one_step = relative_error(history[0], mean)
        assert 0.02 < one_step < 0.045
        return steps * relative_error(history.double().mean(0), mean) / one_step

    assert drift(feedback=False) > 0.6 * steps
    # Only the last step's error remains. Losing residuals when DDP regroups would give sqrt(2).
    assert drift(feedback=True) < 1.2


def test_an_overflow_is_seen_by_all_and_then_forgotten(ranks):
    mean = (exact_sum(2, sum(known_gradient.SIZES)) / 2).numpy()
    for history in ranks.run(known_gradient.gradients, {}, 4, overflow_at=2, size=2):
        assert history[2].isnan().all()
        assert relative_error(history[3], mean) < 0.012


def test_an_unknown_format_is_refused_at_once():
    with pytest.raises(ValueError, match="format must be one of"):
        compression_hook("int2")
