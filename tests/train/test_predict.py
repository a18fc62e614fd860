import pytest

from distill.batch import Document
from distill.drafters.base import Corpus
from distill.drafters.block import DflashRecipe
from distill.sampling import Sampling
from eval.measure import Bench
from eval.stats import accept_length
from tests import tiny
from train.predict import Replay, expected_rounds, pooled


def test_rounds_start_where_the_last_one_ended():
    assert expected_rounds([[1, 1]] * 7) == 3
    assert expected_rounds([[0, 1]] * 7) == 7
    assert expected_rounds([[0.25, 1]] * 2) == 1.75


@pytest.mark.parametrize(("sampling", "tolerance"), [(tiny.GREEDY, 1e-9), (Sampling(0.7, top_k=4), 0.05)])
def test_the_prediction_matches_real_decoding(target, recipe, tmp_path, sampling, tolerance):
    trainer = tiny.trained(target, recipe, sampling=sampling, max_steps=25)
    bench = Bench(target, sampling, 14)
    draft = tiny.reloaded(trainer.drafter, tmp_path, target)
    runs = bench.count(bench.decoder(draft, 3), tiny.prompts(6 if sampling.greedy else 50), "")
    replies = Corpus([Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs], trainer.corpus.features)
    predicted = pooled(Replay(target, sampling).counts(trainer.drafter, replies, 3))
    if isinstance(recipe, DflashRecipe):  # The last blocks of these short replies are narrower than the unroll's.
        tolerance += 0.04
    assert predicted == pytest.approx(accept_length(runs), rel=tolerance)
    assert predicted > 1.1
