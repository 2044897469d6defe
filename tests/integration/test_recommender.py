"""The recommender example. It needs flax nnx."""

import numpy as np
import pytest
import recommender

HEADER = "userId,movieId,rating,timestamp\n"


@pytest.mark.slow
@pytest.mark.stock_xla
def test_it_learns_and_goes_on_learning_once_it_has_grown_and_resumed():
    first, half_way, last = recommender.train(
        recommender.Likes.of(recommender.generated_ratings()), 400
    )
    assert first < 0.05 and half_way > 0.2 and last > half_way + 0.1


def test_ratings_are_read_by_their_columns_names(tmp_path, monkeypatch):
    monkeypatch.setattr(recommender, "FEWEST_LIKES", 1)
    text = '\ufeffrating,"userId",timestamp,movieId\r\n'
    text += "4.5,7,30,11\r\n1,7,20,12\r\n\r\n5,7,10,13\r\n4,9,15,11"
    (tmp_path / "ratings.csv").write_bytes(text.encode())
    likes = recommender.Likes.of(recommender.read_ratings(tmp_path / "ratings.csv"))
    np.testing.assert_equal(
        (likes.users, likes.films, likes.histories[:, :2]),
        ([0, 1, 0], [0, 1, 1], [[-1, -1], [-1, -1], [0, -1]]),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1::2::5::3\n", "must name its columns"),
        (HEADER + "5,2,4,5,3\n", "must name its columns"),
        (HEADER + "1,2,4,3\n1,2,,3\n", "rating 2 is not a number"),
        (HEADER + "1,2,4,3\n", "needs 2,000 ratings"),
        (None, "No such file"),
    ],
)
def test_a_file_that_will_not_do(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(SystemExit):
        recommender.main([str(tmp_path / "ratings.csv")])
    assert message in capsys.readouterr().err
