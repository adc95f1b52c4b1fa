"""Whitening, against each record alone in float64, and inputs that module hooks have seen."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import fractional_matrix_power
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, Subset, TensorDataset

import eachgrad as eg
from eachgrad.forms import base
from eachgrad.gradients.api import run_pass
from eachgrad.gradients.whitening import InputMoments, Whitener
from eachgrad.privacy import Whitening
from eachgrad.privacy.mechanism import Clipper
from tests.privacy.helpers import clipped, movement, small_case, state_of, trainer_for, weights
from tests.privacy.people import Clinic
from tests.zoo import CASES, RAGGED, oracle
from tests.zoo.cases import make_case


def public_like(case):
    generator = torch.Generator().manual_seed(0)
    return tuple(
        x + torch.randn(x.shape, generator=generator) if x.is_floating_point() else x.flip(0)
        for x in (*case.inputs, case.targets)
    )


def root_of(rows, damping=0.1):
    moment = rows.T @ rows
    damped = moment / moment.diagonal().mean() + damping * torch.eye(len(moment)).double()
    return torch.from_numpy(fractional_matrix_power(damped.detach().numpy(), -0.5).real)


def as_saved(grads, trainer):
    return multiplied(grads, trainer.state_dict()["whitening"])


def multiplied(grads, state):
    found = dict(grads)
    for name, (blocks, width, after) in state.items():
        matrix = torch.block_diag(*blocks)[:width, :width].to(grads[name])
        found[name] = (matrix @ grads[name].reshape(-1, width, after)).view(grads[name].shape)
    return found


def rows_of(grads):
    return torch.cat([rows.reshape(len(rows), -1) for rows in grads.values()], 1)


@pytest.mark.parametrize("damping", [0.1, 10])
def test_each_weight_is_whitened_by_its_layers_inputs_on_the_public_batches(damping):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 2, stride=2), nn.Tanh(), nn.Conv2d(3, 4, 3, padding=1)),
        *(nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2), nn.Flatten(), nn.Linear(32, 2)),
    )
    case = make_case(model, torch.randn(5, 2, 6, 6).double())
    public, grads = public_like(case), oracle(case)
    seen = {n: model[:n](public[0]) for n in (0, 2, 4, 6)}
    patches = root_of(F.unfold(seen[0], 2, stride=2).mT.flatten(0, 1), damping)
    grads["0.weight"] = grads["0.weight"].flatten(2) @ patches
    for n, equation in ((2, "noihw,ij->nojhw"), (4, "niohw,ij->njohw")):  # Over channels alone.
        channels = root_of(seen[n].movedim(1, -1).flatten(0, 2), damping)
        grads[f"{n}.weight"] = torch.einsum(equation, grads[f"{n}.weight"], channels)
    moment = seen[6].T @ seen[6] * torch.block_diag(*torch.ones(2, 16, 16))
    grads["6.weight"] = grads["6.weight"] @ root_of(
        torch.linalg.cholesky(moment + 1e-12 * torch.eye(32)).T, damping
    )
    halves = [[x[:2] for x in public], [x[2:] for x in public]]
    trainer = trainer_for(case, whiten=Whitening(halves, damping, block=16), micro_batch=3)
    torch.testing.assert_close(movement(model, trainer.step), clipped(rows_of(grads), 1.0).sum(0))


def assert_exact(case, block, **options):
    grads = oracle(case)
    trainer = trainer_for(case, whiten=Whitening(public_like(case), block=block), **options)
    trainer.backward()
    keep = trainer.state_dict()["mask"]
    rows = rows_of({n: g * keep.get(n, 1) for n, g in as_saved(grads, trainer).items()})
    found = torch.cat([p.grad.flatten() for p in case.model.parameters() if p.requires_grad])
    expected = clipped(rows, 1.0).mean(0)
    assert (found - expected).norm() <= 10 * case.tolerance * expected.norm()


# The rest of the zoo is in the sweep.
FEW = ["conv_transpose_grouped", "weight_standardised", "tied_embedding", "mha_sequence_first"]


@pytest.mark.parametrize("name", FEW)
@pytest.mark.parametrize(("block", "sparsity"), [(512, 0.0), (3, 0.5)])
def test_any_model_gets_the_clipped_sum_of_its_whitened_gradients(name, block, sparsity):
    assert_exact(CASES[name](), block, sparsity=sparsity)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("user_ids", [None, [0, 1, 1, 2, 3]])
@pytest.mark.parametrize("size", [3, 6])  # Fewer positions than filters, and more.
def test_a_wide_convolution_is_whitened_over_its_whole_patch(groups, user_ids, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(12, 14, (3, 5), (2, 1), (1, 2), (1, 2), groups, bias=False)
    case = make_case(conv, torch.randn(5, 12, size, size + 3).double())
    public, rows = public_like(case), oracle(case)["weight"].flatten(2)
    patches = F.unfold(public[0], (3, 5), (1, 2), (1, 2), (2, 1)).mT.reshape(-1, rows.shape[2])
    rows = (rows @ root_of(patches)).flatten(1)
    rows = torch.stack([rows[0], rows[1:3].mean(0), *rows[3:]]) if user_ids else rows
    trainer_for(case, whiten=public, user_ids=user_ids, batch_size=len(rows)).backward()
    torch.testing.assert_close(conv.weight.grad.flatten(), clipped(rows, 1.0).mean(0))


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_gradients_are_whitened(name):
    case, moments = RAGGED[name](), InputMoments(512)

    def losses():
        return case.losses(case.model(*case.inputs), case.targets)

    moments.add(run_pass(losses(), case.model, retain_graph=False).gradients())
    whitener, grads = moments.whitener(0.1), eg.per_sample(losses(), case.model)
    assert whitener.matrices or name == "uneven_bags"  # It has only tables.
    whitener.apply(grads)
    expected = multiplied(oracle(case), whitener.state())
    torch.testing.assert_close(grads.norms(), rows_of(expected).norm(dim=1))
    torch.testing.assert_close(grads.sum(), {name: g.sum(0) for name, g in expected.items()})


def test_a_weight_that_takes_the_generic_path_is_whitened_too(monkeypatch):
    case = small_case()
    trainer = trainer_for(case, whiten=public_like(case), steps=2, optimizer=still(case))
    trainer.step()
    expected = clipped(rows_of(as_saved(oracle(case), trainer)), 1.0).mean(0)
    state = trainer.state_dict()
    first = case.model[0]
    first.forward = lambda x: F.linear(x, first.weight.sinh().asinh(), first.bias)
    for chunk in (base.CHUNK_VALUES, 8):  # Worked out at once, and then on demand.
        monkeypatch.setattr(base, "CHUNK_VALUES", chunk)
        resumed = trainer_for(case, whiten=public_like(case), steps=2, optimizer=still(case))
        resumed.load_state_dict(state)
        resumed.step()
        found = torch.cat([p.grad.flatten() for p in case.model.parameters()])
        torch.testing.assert_close(found, expected)


def still(case):
    return torch.optim.SGD(case.model.parameters(), lr=0.0)


def test_each_layer_is_clipped_after_it_is_whitened():
    case = small_case()
    grads = oracle(case)
    trainer = trainer_for(case, whiten=public_like(case), clipping="per_layer")
    moved = movement(case.model, trainer.step)
    layers = [clipped(g.flatten(1), 0.5).sum(0) for g in as_saved(grads, trainer).values()]
    torch.testing.assert_close(moved, torch.cat(layers))


@pytest.mark.parametrize("micro_batch", [None, 4])
def test_a_person_is_whitened_and_clipped_once(micro_batch):
    clinic, x = Clinic(crops=True), torch.randn(20, 3).double() + 1
    first, bias, second, last = clinic.gradients().split([12, 4, 8, 2], 1)
    first, second = first.view(5, 4, 3) @ root_of(x), second.view(5, 2, 4)
    rows = rows_of(dict(enumerate([first, bias, second @ root_of(clinic.model[:2](x)), last])))
    trainer = clinic.trainer(whiten={"x": x}, micro_batch=micro_batch)
    torch.testing.assert_close(movement(clinic.model, trainer.step), clipped(rows, 1.0).sum(0))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [1e3, math.inf, math.nan])
def test_the_least_damping_keeps_a_record_within_the_bound(autocast, factor):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 40, 8), nn.Flatten(), nn.Linear(80, 50))
    x, public = 1 + 1e-3 * torch.randn(3, 8, 9), 1 + 1e-3 * torch.randn(9, 8, 9)
    x[2] *= factor

    def losses(batch):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return model(batch).float().sum(1)

    def total(records):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        options = {"max_norm": 0.01, "delta": 1e-5, "steps": 1, "noise_multiplier": 0}
        options |= {"batch_size": len(records), "whiten": Whitening(public, damping=1e-3)}
        eg.PrivateTrainer(model, optimizer, records, losses, **options).step()
        return torch.cat([p.grad.flatten() for p in model.parameters()]) * len(records)

    expected = 0.01 if math.isfinite(factor) else 0
    assert (total(x) - total(x[:2])).norm() == pytest.approx(expected, abs=2e-6)


def test_whitening_reads_no_value_and_so_never_waits_for_a_device():
    model = nn.Sequential(nn.Conv1d(8, 40, 8), nn.Flatten(), nn.Linear(80, 50))
    x, moments = torch.randn(3, 8, 9), InputMoments(64)
    moments.add(run_pass(model(x).sum(1), model, retain_graph=False).gradients())
    parameters = dict(model.to("meta").named_parameters())
    grads = eg.per_sample(model(x.to("meta")).sum(1), model)
    Whitener.from_state(moments.whitener(0.1).state(), parameters).apply(grads)
    total, _ = Clipper("flat", torch.ones((), device="meta")).sum(grads)
    assert [t.shape for t in total.values()] == [p.shape for p in parameters.values()]


def test_the_matrices_follow_the_weights_and_not_the_records():
    def matrices(scale):
        case, calls = small_case(dropout=0.5), []
        case.model[0] = spectral_norm(case.model[0])
        public = public_like(case)
        case.inputs[0].mul_(scale)
        whiten = Whitening(lambda: calls.append(1) or public, every=2)
        trainer = trainer_for(case, whiten=whiten, steps=5)
        trainer.step()
        first = trainer.state_dict()["whitening"]["3.weight"][0]
        trainer.fit(progress=False)
        assert len(calls) == 3
        assert not torch.allclose(first, trainer.state_dict()["whitening"]["3.weight"][0])
        return first

    with torch.random.fork_rng():
        assert torch.equal(*(matrices(s) for s in (1, 100) if torch.manual_seed(0)))


def test_measuring_leaves_the_model_and_the_generators_alone():
    def after_a_step(whitens):
        torch.manual_seed(0)
        case = small_case(dropout=0.5)
        case.model[0] = spectral_norm(case.model[0])
        trainer_for(case, still(case), whiten=public_like(case) if whitens else None).step()
        return state_of(case.model), torch.get_rng_state()

    torch.testing.assert_close(after_a_step(True), after_a_step(False), rtol=0, atol=0)


def test_a_resumed_run_has_the_same_matrices(tmp_path):
    def run(steps, load=False):
        case = small_case()
        optimizer = torch.optim.SGD(case.model.parameters(), lr=0.5)
        trainer = trainer_for(case, optimizer, whiten=public_like(case), steps=4)
        if load:
            trainer.load(tmp_path / "run.pt")
        for _ in range(steps):
            trainer.step()
        trainer.save(tmp_path / "run.pt")
        return weights(case.model)

    whole, _ = run(4), run(2)
    assert torch.equal(run(2, load=True), whole)


def test_private_records_are_refused_and_others_beside_them_are_not():
    case = small_case(records=20)
    x, y = *case.inputs, case.targets
    everything, private = TensorDataset(x, y), TensorDataset(x[:12], y[:12])

    items = list(private)

    def step(dataset, whiten):
        trainer_for(case, still(case), dataset, batch_size=4, whiten=whiten).step()

    for dataset, whiten in [
        (private, DataLoader(private)),
        (private, DataLoader(Subset(private, [3]))),
        (private, DataLoader(everything)),
        (private, [(x[11:], y[11:])]),
        (Subset(everything, [15, 0, 9, 3]), (x[9:10], y[12:13])),
        (items, DataLoader(items[5:])),
        (private, lambda: (x[:4], y[12:16])),
        (Subset(everything, range(12)), DataLoader(Subset(everything, range(11, 20)))),
    ]:
        with pytest.raises(eg.InvalidArgument, match="private records"):
            step(dataset, whiten)
    step(private, (x[12:], y[12:]))
    step(Subset(everything, [15, 0, 9, 3]), (x[10:15], y[10:15]))
    step(items[:5], DataLoader(items[5:]))
    step(Subset(everything, range(12)), DataLoader(Subset(everything, range(12, 20)), 4))


def test_bad_batches_cost_nothing_and_say_why():
    case = small_case()
    x, y = public_like(case)
    for whiten in (iter([(x, y)]), True, "noise", TensorDataset(x, y)):
        with pytest.raises(eg.InvalidArgument, match="whiten"):
            trainer_for(case, whiten=whiten)
    for bad in ({"damping": 0}, {"damping": math.inf}, {"every": 0}, {"block": 1.5}):
        with pytest.raises(eg.InvalidArgument, match=next(iter(bad))):
            Whitening([], **bad)
    for whiten, message in [([], "at least one"), ((x / 0, y), "NaN"), ([x, y], "several batches")]:
        trainer = trainer_for(case, whiten=whiten, noise_multiplier=1.0)
        with pytest.raises(Exception, match=message):
            trainer.step()
        assert trainer.epsilon() == 0
