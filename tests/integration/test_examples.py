import unicodedata

import digits
import outliers
import pytest
import six_bytes
import word_vectors

pytestmark = pytest.mark.stock_xla


@pytest.mark.slow
@pytest.mark.parametrize("recipe", digits.RECIPES, ids=lambda recipe: recipe.name)
def test_digits_are_learned(recipe):
    assert digits.train(recipe, epochs=6) >= 0.97


def test_smooth_l1_ignores_the_outliers():
    errors = {name: outliers.held_out_error(loss) for name, loss in outliers.LOSSES.items()}
    assert errors["smooth L1"] < 1.1 * outliers.NOISE
    assert errors["squared error"] > 10 * outliers.NOISE


@pytest.mark.slow
def test_word_vectors_learn_from_the_default_text():
    corpus = word_vectors.Corpus(word_vectors.read_words(None), rows=20_000)
    dense, caught_up, lazy = (word_vectors.train(corpus, x, 100) for x in word_vectors.FORMS)
    first = word_vectors.held_out_loss(corpus, word_vectors.init_params(corpus))
    assert max(run.held_out_loss for run in (dense, caught_up, lazy)) < 0.8 * first
    assert word_vectors.distance(corpus, caught_up, dense) < 2e-3
    assert word_vectors.distance(corpus, lazy, dense) > 0.1
    nearest = word_vectors.neighbours(corpus, caught_up.params)
    assert any(f"{word}s" in near for word, near in nearest.items())


@pytest.mark.parametrize(
    "model", ["outliers", pytest.param("word vectors", marks=pytest.mark.slow)]
)
def test_six_bytes_end_within_2_percent_of_float32(model):
    final_loss = six_bytes.MODELS[model]
    assert final_loss("stochastic") == pytest.approx(final_loss("float32"), rel=0.02)


def test_text_is_read_the_same_however_it_was_saved(tmp_path):
    text = "Caf\u00e9 au lait,\nna\u00efve WORDS 12"
    forms = [text, "\ufeff" + text.replace("\n", "\r\n"), unicodedata.normalize("NFD", text)]
    for form in forms:
        (tmp_path / "text").write_bytes(form.encode())
        expected = ["caf\u00e9", "au", "lait", "na\u00efve", "words"]
        assert word_vectors.read_words(tmp_path / "text") == expected
    (tmp_path / "text").write_bytes("\u0939\u093f\u0902\u0926\u0940 ok".encode())
    assert word_vectors.read_words(tmp_path / "text") == ["\u0939\u093f\u0902\u0926\u0940", "ok"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("caf\u00e9 ".encode("cp1252"), "Save it as UTF-8"),
        ("plain words".encode("utf-16-le"), "Save it as UTF-8"),
        (b"too few words", "needs at least"),
        (None, "No such file"),
    ],
)
def test_a_file_that_will_not_do(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        word_vectors.main([str(tmp_path / "text")])
    assert message in capsys.readouterr().err
