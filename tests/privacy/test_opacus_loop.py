"""What the user's own loop does around the model: skipping, logging, keeping and resuming."""

import math
import warnings
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from eachgrad import EachgradError, SamplesInteract
from eachgrad.compat.opacus import BatchMemoryManager, PrivacyEngine
from tests.privacy.helpers import movement, small_case, torch_is_as_it_was, trainer_for, weights
from tests.privacy.opacus_loop import Loop, expected_sum, spent

FAINT = 1e-12


def step_on(loop, x, y):
    loop.optimizer.zero_grad()
    F.mse_loss(loop.model(x), y).backward()
    loop.optimizer.step()


def skips_empty_batches(loop):
    for x, y in loop.loader:
        if len(x):
            step_on(loop, x, y)


def skips_a_nan_loss(loop):
    for x, y in loop.loader:
        loss = F.mse_loss(loop.model(x), y)
        if len(x) and loss.isnan():
            continue
        loss.backward()
        loop.optimizer.step()


def carries_on_after_an_error(loop):
    for x, y in loop.loader:
        with suppress(ZeroDivisionError):
            F.mse_loss(loop.model(x), y).backward()
            1 / int(y.isfinite().all())
            loop.optimizer.step()


@pytest.mark.parametrize(
    "train", [skips_empty_batches, skips_a_nan_loss, carries_on_after_an_error]
)
def test_a_skipped_step_is_refused(train):
    case = small_case()
    case.targets[5] = math.nan
    loop = Loop(case, batch_size=1, noise_multiplier=1.0)
    loop.optimizer.param_groups[0]["lr"] = 0.01

    def three_epochs():
        for _ in range(3):
            train(loop)

    with pytest.raises(EachgradError, match=r"without optimizer\.step"):
        three_epochs()
    assert torch_is_as_it_was()


def test_a_batch_that_was_left_comes_again_so_leaving_cannot_choose():
    loop = Loop(batch_size=4, noise_multiplier=1.0)
    step_on(loop, *next(iter(loop.loader)))
    left, again = (next(iter(loop.loader))[0].tolist() for _ in range(2))
    assert left == again

    def break_on_every_batch():
        for _ in range(5):
            for x, _ in loop.loader:
                loop.model(x)
                break

    with pytest.raises(EachgradError, match=r"without optimizer\.step"):
        break_on_every_batch()


def test_a_schedule_must_not_count_pieces():
    loop = Loop(noise_multiplier=1.0)
    rates = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.5)
    options = {"data_loader": loop.loader, "optimizer": loop.optimizer}

    def train(after_step):
        with BatchMemoryManager(max_physical_batch_size=5, **options) as pieces:
            for batch in pieces:
                step_on(loop, *batch)
                after_step()

    with (
        pytest.raises(EachgradError, match="between the pieces"),
        warnings.catch_warnings(action="ignore"),
    ):
        train(rates.step)
    loop.optimizer.attach_step_hook(lambda optimizer: rates.step())
    with warnings.catch_warnings(action="ignore"):
        train(lambda: None)
    assert len(loop.engine.accountant) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_record_that_the_loop_stores_in_a_buffer_is_found(when):
    loop = Loop(noise_multiplier=1.0)
    loop.case.model.register_buffer("example", torch.zeros(3))

    def train():
        for x, y in loop.loader:
            if when == "before":
                loop.model.example.copy_(x[0])
            step_on(loop, x, y)
            loop.model.example.copy_(x[0])

    with pytest.raises(SamplesInteract, match="changes example"):
        train()


def test_a_number_read_in_an_earlier_step_must_not_reach_the_loss():
    loop = Loop(noise_multiplier=1.0)

    def train(level):
        for _ in range(2):
            for x, y in loop.loader:
                loss = F.mse_loss(loop.model(x), y)
                (loss / level).backward()
                loop.optimizer.step()
                level = 0.9 * level + 0.1 * loss.item()

    with pytest.raises(SamplesInteract, match="reads a raw value of the batch"):
        train(1.0)


def test_constants_that_a_poisson_batch_comes_to_equal_stay_constants():
    case, sizes, steps, temperature = small_case(32), set(), 4, 0.25
    loop = Loop(case, batch_size=4, noise_multiplier=1.0)
    loop.optimizer.param_groups[0]["lr"] = 0.01
    for _ in range(8):
        for x, y in loop.loader:
            time = torch.randint(0, steps, (x.shape[0],))
            out = loop.model(x + time[:, None]) / temperature
            ((out - y).square().sum() / (2 * max(len(x), 1))).backward()
            loop.optimizer.step()
            sizes.add(len(x))
    assert {2, 3, 4} <= sizes


def test_evaluating_on_the_private_loader_skips_no_step():
    loop = Loop(batch_size=4, noise_multiplier=1.0)
    for _ in range(2):
        with torch.no_grad():
            assert sum(len(loop.model(x)) for x, _ in loop.loader) >= 0
        for batch in loop.loader:
            step_on(loop, *batch)
    assert loop.engine.get_epsilon(1e-5) == spent(6)


def logs_around_the_loss(model, x, y, log):
    out, weight = model(x), 0.0
    log.append((out.sign() == y.sign()).sum().item())
    loss = weight * F.cross_entropy(out, y.argmax(1)) + F.mse_loss(out, y)
    value = loss.item()
    if not math.isfinite(value):
        log.append(out.detach().numpy())
    return loss


def asserts_on_the_batch(model, x, y, log):
    assert not x.isnan().any()
    if x.abs().max() > 100:
        raise ValueError("Out of range.")
    return F.mse_loss(model(x), y)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def uses_a_function(model, x, y, log):
    return F.mse_loss(Doubled.apply(model(x)) / 2, y)


def divides_by_the_length(model, x, y, log):
    records, width = y.shape
    return (model(x.view(records, -1)) - y).square().sum() / (records * width)


def fills_a_buffer(model, x, y, log):
    inputs = torch.zeros(len(x), 3, dtype=x.dtype)
    inputs[:] = x
    return F.mse_loss(model(inputs), y)


HARMLESS = [logs_around_the_loss, asserts_on_the_batch, uses_a_function]
HARMLESS += [divides_by_the_length, fills_a_buffer]


@pytest.mark.parametrize("records", [2, 3, 12])
@pytest.mark.parametrize("loss", HARMLESS)
def test_loops_that_treat_each_record_alone_are_accepted(loss, records):
    loop = Loop(small_case(records), noise_multiplier=FAINT)
    moved = loop.moved(loss=lambda batch: loss(loop.model, *batch, []))
    assert_close(moved, expected_sum(small_case(records)))


def branches_on_a_rare_record(model, x, y):
    if x.max() > 100:
        x = x.tanh()
    return F.mse_loss(model(x), y)


def branches_on_a_number(model, x, y):
    largest = x.max().item()
    if largest > 100:
        x = x.tanh()
    return F.mse_loss(model(x), y)


def scales_by_a_number(model, x, y):
    return F.mse_loss(model(x / math.sqrt(x.var().item())), y)


def centres_in_numpy(model, x, y):
    centred = y.numpy() - y.numpy().mean(0)
    return nn.MSELoss()(model(x), torch.from_numpy(centred))


def sets_an_attribute(model, x, y):
    model.scale = x.abs().max().item()
    return F.mse_loss(model(x), y)


def picks_the_smaller_loss(model, x, y):
    out = model(x)
    return min(F.mse_loss(out, y), F.l1_loss(out, y))


READS = [branches_on_a_rare_record, branches_on_a_number, scales_by_a_number]
READS += [centres_in_numpy, sets_an_attribute, picks_the_smaller_loss]


@pytest.mark.parametrize("loss", READS)
def test_a_value_that_the_loop_reads_must_not_reach_the_loss(loss):
    loop = Loop(noise_multiplier=1.0)
    with pytest.raises(SamplesInteract, match=r"hands the batch's values to Python.*_loop\.py:\d+"):
        loop.epoch(loss=lambda batch: loss(loop.model, *batch))
    assert len(loop.engine.accountant) == 0


def test_a_weight_computed_from_the_batchs_size_is_refused():
    def loss(batch):
        share = len(batch[0]) / 100
        return share * loop.loss(batch)

    loop = Loop(noise_multiplier=1.0)
    with pytest.raises(SamplesInteract, match="from the batch's size"):
        loop.epoch(loss=loss)


def test_a_statistic_kept_after_the_step_is_known_when_it_comes_back():
    loop = Loop(noise_multiplier=1.0)

    def train(centre):
        for _ in range(2):
            for x, y in loop.loader:
                step_on(loop, x - centre, y)
                centre = 0.9 * centre + 0.1 * x.mean(0)

    with pytest.raises(SamplesInteract, match="another batch"):
        train(torch.zeros(3))
    assert len(loop.engine.accountant) == 1


def test_batches_taken_with_next_are_followed():
    loop = Loop(noise_multiplier=FAINT)
    moved = movement(loop.model, lambda: step_on(loop, *next(iter(loop.loader))))
    assert_close(moved, expected_sum(small_case()))
    x, y = next(iter(loop.loader))
    assert x.shape == (len(y), 3)
    assert torch_is_as_it_was()
    with pytest.raises(SamplesInteract, match="in std"):
        step_on(loop, x, y / y.std())
    assert torch_is_as_it_was()


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("ending", ["last_batch", "break", "error", "interrupt", "held_iterator"])
def test_torch_is_left_as_it_was_however_the_loop_ends(ending):
    loop = Loop(batch_size=4, noise_multiplier=1.0)
    batches = iter(loop.loader)
    if ending == "held_iterator":
        x, y = next(batches)
        step_on(loop, x, y)
    if ending == "interrupt":
        loop.case.model[1].register_forward_hook(interrupt)
    with suppress(KeyError, KeyboardInterrupt):
        for number, (x, y) in enumerate(loop.loader if ending != "held_iterator" else ()):
            if number == 1 and ending == "break":
                break
            step_on(loop, x, y)
            if ending == "error":
                raise KeyError
    assert type(x + 1) is type(x) is torch.Tensor
    assert torch_is_as_it_was()


@pytest.mark.parametrize("seed", [None, 0])
def test_the_loaders_generator_does_not_fix_the_batches(seed):
    def batches():
        generator = torch.Generator() if seed is None else torch.Generator().manual_seed(seed)
        loader = DataLoader(torch.arange(200.0), 20, shuffle=True, generator=generator)
        return [batch.tolist() for batch in Loop(loader=loader).loader]

    assert batches() != batches()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_records_cannot_meet_in_the_dataset(workers):
    class Centring(TensorDataset):
        def __getitems__(self, indices):
            x, y = self[indices]
            return list(zip(x - x.mean(0), y, strict=True))

    case = small_case()
    loader = DataLoader(Centring(*case.inputs, case.targets), 12, num_workers=workers)
    assert_close(Loop(case, loader=loader).moved(), expected_sum(small_case()))


def test_only_a_seeded_noise_generator_fixes_the_run():
    def run(generator):
        loop = Loop(batch_size=4, noise_multiplier=1.0, noise_generator=generator)
        return loop.moved(loss=lambda batch: F.mse_loss(loop.model(batch[0]), batch[1]))

    assert not torch.equal(run(torch.Generator()), run(torch.Generator()))
    assert torch.equal(*(run(torch.Generator().manual_seed(1)) for _ in range(2)))


@pytest.mark.parametrize("secure_mode", [False, True])
def test_released_sums_lie_on_a_grid(secure_mode):
    engine = PrivacyEngine(secure_mode=secure_mode)
    loop = Loop(engine=engine, noise_multiplier=1.0, loss_reduction="sum")
    loop.epoch(loss=lambda batch: len(batch[0]) * loop.loss(batch))
    cells = torch.cat([p.grad.flatten() for p in loop.model.parameters()]) * 4096
    assert torch.equal(cells, cells.round())
    assert (cells % 2).any()


def test_spectral_norm_advances_as_it_does_in_the_trainer():
    def case():
        found = small_case()
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(found.model[0], n_power_iterations=1)
        found.model[0].parametrizations.weight[0]._v.copy_(torch.eye(3)[0])
        return found

    ours, theirs = Loop(case()), case()
    assert_close(ours.moved(), movement(theirs.model, trainer_for(theirs).step))
    assert_close(dict(ours.case.model.state_dict()), dict(theirs.model.state_dict()))
    assert not torch.equal(theirs.model[0].parametrizations.weight[0]._v, torch.eye(3)[0].double())


def test_the_optimisers_state_carries_the_privacy_spent():
    first, second = (Loop(noise_multiplier=1.0) for _ in range(2))
    first.epoch()
    state = first.optimizer.state_dict()
    first.epoch()
    for loop, steps in ((first, 2), (second, 1), (second, 1)):
        loop.optimizer.load_state_dict(state)
        assert loop.engine.get_epsilon(1e-5) == spent(steps, rate=1.0)
    model, engine = small_case().model, PrivacyEngine()
    plain = torch.optim.SGD(model.parameters(), lr=1)
    plain.load_state_dict(state)
    parts = {"module": model, "optimizer": plain, "data_loader": first.loader}
    engine.make_private(**parts, noise_multiplier=1.0, max_grad_norm=1.0)
    assert engine.get_epsilon(1e-5) == spent(1, rate=1.0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_its_own_checkpoint_without_forgetting(tmp_path):
    import lightning

    class Private(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            case, self.engine = small_case(), PrivacyEngine()
            self.net, self.optimizer, self.loader = self.engine.make_private(
                module=case.model,
                optimizer=torch.optim.SGD(case.model.parameters(), lr=0.1),
                data_loader=DataLoader(TensorDataset(*case.inputs, case.targets), 4),
                noise_multiplier=1.0,
                max_grad_norm=1.0,
            )

        def configure_optimizers(self):
            return self.optimizer

        def training_step(self, batch):
            loss = F.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss, batch_size=4)
            return loss

    def fit(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, **quiet)
        module = Private()
        trainer.fit(module, module.loader, **options)
        return module.engine.get_epsilon(1e-5), trainer.checkpoint_callback.best_model_path

    epsilon, path = fit(2)
    assert (epsilon, fit(3, ckpt_path=path)[0]) == (spent(6), spent(9))
    assert torch_is_as_it_was()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap_model", [True, False])
def test_the_transformers_trainer_never_divides_by_the_batchs_tokens(wrap_model, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(11, (4, 6))
    labels = tokens.masked_fill(torch.arange(6) > torch.arange(1, 5)[:, None], -100)
    records = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    alone = (model(x[None], labels=y[None]).loss for x, y in zip(tokens, labels, strict=True))
    rows = [torch.autograd.grad(loss, list(model.parameters())) for loss in alone]
    expected, before = sum(map(nn.utils.parameters_to_vector, rows)) / 4, weights(model)
    wrapped, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(records, 4),
        noise_multiplier=FAINT,
        max_grad_norm=1e3,
        wrap_model=wrap_model,
    )
    settings = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path, lr_scheduler_type="constant", **settings)
    trainer = Trainer(wrapped if wrap_model else model, arguments, optimizers=(optimizer, None))
    trainer.get_train_dataloader = lambda: loader
    if wrap_model:
        trainer.train()
        assert_close(before - weights(model), expected, atol=1e-5, rtol=1e-4)
    else:
        with pytest.raises(SamplesInteract, match="own count"):
            trainer.train()
        assert torch.equal(weights(model), before)
