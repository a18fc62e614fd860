import pytest
import torch
from torch.testing import assert_close

from distill.batch import Batch
from distill.drafters import Corpus
from distill.errors import UserError
from distill.objectives.divergences import ForwardKl
from distill.run.ranks import balance
from distill.runtime.cpu import int16
from tests import tiny
from train.data.features import TargetFeatures
from train.optim import Muon, lr_factor
from train.stored.resume import Progress, Saver, load_snapshot


def weights(trainer):
    return {name: p.detach().clone() for name, p in trainer.drafter.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_training_lowers_the_loss(target, recipe, optimizer):
    trainer = tiny.trainer(target, tiny.smooth(recipe), optimizer=optimizer, max_steps=25, batch_size=6)
    first, *_, last = (trainer.step(step) for step in range(25))
    assert last["train/loss"] < 0.75 * first["train/loss"]
    assert last["train/acceptance_1"] > first["train/acceptance_1"] + 0.1


def test_accumulation_changes_nothing(target, recipe):
    whole, cut = (tiny.trainer(target, recipe, micro_batch_tokens=tokens, max_anchors=9) for tokens in (1000, 10))
    for step in range(3):
        first = whole.step(step)
        second = cut.step(step)
        for key in ("train/loss", "train/grad_norm"):
            assert first[key] == pytest.approx(second[key], rel=1e-3)


def test_gradients_are_clipped(target):
    trainer = tiny.trainer(target, tiny.RECIPES["eagle3"], clip=0.01)
    norms = []
    parameters = [parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad]
    trainer.optimizers[0].register_step_pre_hook(
        lambda *_: norms.append(torch.cat([p.grad.flatten() for p in parameters]).norm())
    )
    assert trainer.step(0)["train/grad_norm"] > 0.1
    assert norms[0] == pytest.approx(0.01, rel=1e-3)


def test_an_epoch_visits_each_document_once(target):
    trainer = tiny.trainer(target, tiny.RECIPES["lm"], max_steps=None, epochs=2)
    seen = [sample.document for step in range(trainer.steps) for sample in trainer.feed.step(step).samples]
    assert len(seen) == 12
    assert set(seen[:6]) == set(seen[6:]) == set(trainer.corpus.documents)
    assert seen[:6] != seen[6:]


def test_in_bf16_every_weight_stays_fp32_and_moves(model, recipe, tmp_path):
    """Updates of this size round away in bf16 weights."""
    target = tiny.load_target(model, precision="bf16")
    trainer = tiny.trainer(target, recipe, lr=1e-4, max_steps=3)
    outputs = []
    linear = next(module for module in trainer.drafter.modules() if isinstance(module, torch.nn.Linear))
    hook = linear.register_forward_hook(lambda _, inputs, output: outputs.append(output.dtype))
    before = weights(trainer)
    for step in range(3):
        trainer.step(step)
    hook.remove()
    assert set(outputs) == {torch.bfloat16}
    for name, after in weights(trainer).items():
        assert after.dtype == torch.float32
        assert not torch.equal(after, before[name]), name
    assert {p.dtype for p in tiny.reloaded(trainer.drafter, tmp_path, target).parameters()} == {torch.bfloat16}


def test_ten_steps_equal_five_and_five(target, recipe, tmp_path):
    settings = {"max_steps": 10, "max_anchors": 9}
    whole, first, second = (
        tiny.trained(target, recipe, **settings),
        *(tiny.trainer(target, recipe, **settings) for _ in "ab"),
    )
    for step in range(5):
        first.step(step)
    Saver(tmp_path, first).save(Progress(5, {"step-5": 1.5}))
    assert load_snapshot(tmp_path, second) == Progress(5, {"step-5": 1.5})
    for step in range(5, 10):
        second.step(step)
    assert_close(weights(second), weights(whole), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_before_the_update(target):
    trainer = tiny.trainer(target, tiny.RECIPES["eagle3"])
    trainer.drafter.fc.scale[0] = torch.nan
    before = weights(trainer)
    with pytest.raises(UserError, match="not finite at step 1"):
        trainer.step(0)
    assert_close(weights(trainer), before, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_follows_torchs(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in "ab")
    optimizers = (
        Muon([ours], lr=0.1, weight_decay=0.1, dtype=torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for seed in range(3):
        gradient = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        ours.grad = gradient
        theirs.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 1).norm()


@pytest.mark.parametrize("library", [torch, int16] if tiny.HAS_INT16 else [torch])
@pytest.mark.parametrize("is_tall", [False, True])
def test_muon_in_blocks_updates_each_as_if_it_were_a_matrix(is_tall, library):
    def updated(gradient, **settings):
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        weight.grad = gradient
        Muon([weight], lr=0.1, weight_decay=0, dtype=torch.float32, **settings).step()
        return weight.detach()

    gradient = torch.randn(21, 40, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([updated(part) for part in gradient.split(7)])
    found = updated(gradient.T if is_tall else gradient, block=8, library=library)
    assert_close(found.T if is_tall else found, expected, atol=1e-4, rtol=0)
    assert (updated(gradient) - expected).norm() > 0.1 * expected.norm()


def test_work_is_shared_out_evenly_and_keeps_its_order():
    assert balance([1, 5, 3, 2, 1], 2) == [[0, 1], [2, 3, 4]]
    assert balance([4], 2) == [[0], []]


def test_the_schedule_warms_up_holds_and_decays():
    assert [lr_factor(step, 10, warmup=0.2, decay=0.4) for step in range(10)] == [
        0.5,
        1,
        1,
        1,
        1,
        1,
        1,
        0.75,
        0.5,
        0.25,
    ]


def test_a_micro_batch_holds_no_more_anchors_than_asked(target):
    trainer = tiny.trainer(target, tiny.RECIPES["dflash"], batch_size=5, max_anchors=4, micro_batch_anchors=9)
    assert [len(batch.anchors) for batch, _ in trainer.feed.load(0)] == [8, 8, 4]


def test_online_features_are_the_same_packed_as_one_by_one(model):
    target = tiny.load_target(model, "stock")
    corpus = tiny.corpus(target, tiny.RECIPES["eagle3"])
    taps = tiny.RECIPES["eagle3"].feature_layers(target.pretrained)
    alone = [torch.cat(target.prefill(target.new_cache(), each.tokens, taps), -1)[0] for each in corpus.documents]
    torch.testing.assert_close(torch.cat(corpus.features(corpus.documents), -1), torch.cat(alone), rtol=0.01, atol=1e-4)


def test_a_snapshot_is_not_resumed_on_other_replies(target, tmp_path):
    recipe = tiny.RECIPES["eagle3"]
    Saver(tmp_path, tiny.trainer(target, recipe)).save(Progress(1))
    with pytest.raises(UserError, match="other replies"):
        load_snapshot(tmp_path, tiny.trainer(target, recipe, data=tiny.corpus(target, recipe, length=13)))


def test_recomputing_activations_saves_fewer_and_changes_nothing(target, recipe):
    def stepped(recompute):
        trainer = tiny.trainer(target, recipe, checkpoint_activations=recompute)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            trainer.step(0)
        return weights(trainer), sum(saved)

    plain, kept = stepped(False)
    recomputed, fewer = stepped(True)
    assert_close(recomputed, plain)
    assert fewer < kept


@pytest.mark.parametrize("anchors", [None, 4])
def test_the_hosts_counts_equal_the_devices(target, anchors):
    chunks = []
    trainer = tiny.trainer(
        target,
        tiny.RECIPES["dflash"],
        objective=lambda chunk: chunks.append(chunk) or ForwardKl()(chunk),
        max_anchors=anchors,
        chunk=15,
    )
    samples = trainer.feed.step(0).samples
    loss = trainer.loss
    documents, picked = zip(*samples, strict=True)
    batch = Batch.pack(documents, "cpu", picked)
    chain, valid = batch.chain(loss.depth)
    assert sum(loss.total_weight(*sample) for sample in samples) == pytest.approx(float(loss.weights(valid).sum()))
    features = trainer.corpus.features(documents)
    loss(trainer.drafter, batch, features)
    for chunk, part in zip(chunks, chain.split(5), strict=True):
        positions, rows = part.unique(return_inverse=True)
        assert_close((chunk.final, chunk.rows), (features.final[positions], rows))


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_gpus_pass_in_bf16_gives_the_gradients_of_fp32(model, target, recipe, recompute):
    recipe = tiny.smooth(recipe)
    gpu = tiny.load_target(model, device="cuda", precision="bf16")
    here = tiny.trained(target, recipe, max_steps=2, chunk=20)
    features = TargetFeatures(gpu, here.drafter.feature_layers)
    there = tiny.trainer(
        gpu, recipe, Corpus(here.corpus.documents, features), checkpoint_activations=recompute, chunk=20
    )
    there.drafter.load_state_dict(here.drafter.state_dict())
    for trainer in (here, there):
        trainer.accumulate(0)
    for (name, ours), theirs in zip(there.drafter.named_parameters(), here.drafter.parameters(), strict=True):
        if theirs.requires_grad:
            assert (ours.grad.cpu() - theirs.grad).norm() < 0.25 * theirs.grad.norm(), name


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 8])
def test_muon_in_stacks_updates_each_matrix_as_it_does_alone(block):
    gradients = [torch.randn(shape) * 10**index for index, shape in enumerate([(16, 40), (40, 16), (16, 40), (40, 16)])]
    updated = []
    for device in ("cpu", "cuda"):
        matrices = [torch.nn.Parameter(torch.ones_like(gradient, device=device)) for gradient in gradients]
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient.to(device)
        Muon(matrices, lr=0.1, weight_decay=0.1, dtype=torch.float32, block=block).step()
        updated.append([matrix.detach().cpu() for matrix in matrices])
    assert_close(*updated, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_a_drafts_experts_train_in_bf16_on_a_gpu(tmp_path):
    folder = tiny.save_model(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    trainer = tiny.trainer(tiny.load_target(folder, device="cuda", precision="bf16"), tiny.RECIPES["lm"])
    experts = next(module for module in trainer.drafter.modules() if hasattr(module, "has_gate"))
    products = set()
    experts.act_fn.register_forward_pre_hook(lambda _, inputs: products.add(inputs[0].dtype))
    before = experts.down_proj.clone()
    trainer.step(0)
    assert (products, experts.down_proj.dtype) == ({torch.bfloat16}, torch.float32)
    assert not torch.equal(experts.down_proj, before)
