import re
import zipfile

import pytest
import torch
import torch_pinion as pinion
from support import ROOT, run_script
from torch_pinion._demo import files
from torch_pinion._demo.ratings import Ratings, generate, read_movielens
from torch_pinion._demo.recommend import run, split

MOVIELENS = ROOT.parent / "shared" / "data" / "ml-latest-small.zip"

pytestmark = pytest.mark.setups("host")

MOVIES = 'movieId,title,genres\n007,"Spy, The",Action|None\n7,Seven,(no genres listed)\n'
RATINGS = "userId,movieId,rating,timestamp\nNA,007,4.5,1\n1,7,3,2\n"


def recommend(*arguments):
    output = run_script("-m", "torch_pinion", "demo", "recommend", *arguments).stdout
    return float(re.search(r"test RMSE +([\d.]+)", output)[1]), output


def train(ratings, device, epochs=2):
    return run(ratings, *split(ratings, 0), torch.device(device), epochs, 0)


def write_folder(folder, ratings=RATINGS, movies=MOVIES, encoding="utf-8"):
    (folder / "ratings.csv").write_bytes(ratings.encode(encoding))
    (folder / "movies.csv").write_bytes(movies.encode(encoding))
    return folder


def assert_is_the_sample(ratings):
    assert ratings.users == ["NA", "1"]
    assert ratings.films == ["007", "7"]
    assert ratings.scores.tolist() == [4.5, 3]
    assert ratings.genres == {"007": ["Action", "None"], "7": []}


@pytest.mark.skipif(not MOVIELENS.exists(), reason=f"{MOVIELENS} is absent")
def test_movielens_is_predicted_as_well_as_by_a_plain_factorisation():
    rmse, output = recommend("--data", MOVIELENS)
    assert rmse <= 0.88
    assert "100,836 ratings, 610 users, 9,724 rated films, 19 genres" in output


def test_without_data_it_learns_generated_ratings_and_says_so():
    rmse, output = recommend("--driver", "sim", "--epochs", "4")
    assert 0.5 < rmse < 0.75  # the noise is 0.5, and the ratings' deviation is about 1
    for text in ("generated ratings", "epoch   4/4", "ratings a second", "device memory"):
        assert text in output


def test_the_device_trains_as_the_cpu_does_and_has_no_race():
    ratings = generate(count=5000)
    with pinion.check_races():
        on_device = train(ratings, "pinion")
    assert on_device.rmse == pytest.approx(train(ratings, "cpu").rmse, abs=1e-3)


def test_held_out_ratings_are_not_trained_on():
    ratings = generate(count=5000)
    ratings.scores = torch.randn(5000)
    result = train(ratings, "cpu", epochs=10)
    assert result.rmse > 0.98 * result.rmse_of_mean


def test_equal_ratings_of_unknown_films_without_genres_are_predicted_exactly():
    ids = list("abcdefghij")
    ratings = Ratings("", ids, ids, torch.full((10,), 3.0), {film: [] for film in ids})
    assert train(ratings, "pinion").rmse == 0


def test_too_few_ratings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at least 10 ratings, but found 2"):
        split(read_movielens(write_folder(tmp_path)), 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "ratings",
    [
        RATINGS.replace("\n", "\r\n"),
        '"userId";"movieId";"rating"\n"NA";"007";"4,5"\n"1";"7";"3,0"',
        "RATING\tMovie ID\t\tuser_id\t\n4.5\t007\t\tNA\t\n\t\t\t\t\n3\t7\t\t1\t\n",
        "Ratings by userId and movieId,,\n,,\nuserId, movieId, rating\nNA, 007, 4.5,,\n\n1, 7, 3\n",
    ],
    ids=["windows", "decimal comma", "headings", "title"],
)
def test_the_reader_takes_what_a_spreadsheet_saves(tmp_path, ratings, encoding):
    assert_is_the_sample(read_movielens(write_folder(tmp_path, ratings, encoding=encoding)))


def test_an_archive_and_its_unpacked_folder_are_read_alike(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("small/Ratings.CSV", RATINGS)
        archive.writestr("small/movies.csv", MOVIES)
        archive.extractall(tmp_path / "unpacked")
    assert_is_the_sample(read_movielens(tmp_path / "data.zip"))
    assert_is_the_sample(read_movielens(tmp_path / "unpacked"))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"ratings": RATINGS + "1,7,NaN,3\n"}, "ratings.csv, line 4: the rating 'NaN' is not"),
        ({"ratings": RATINGS + "1,7,964982703\n"}, "line 4: the rating '964982703' is not"),
        ({"ratings": RATINGS + "1,7\n"}, "line 4: the rating '' is not"),
        ({"ratings": RATINGS + "1,7,4,5,3\n"}, "line 4: found 5 cells, but the header has 4"),
        ({"ratings": RATINGS + ",7,4,3\n"}, "line 4: userId is empty"),
        ({"ratings": RATINGS + "1,07,4,3\n"}, "line 4: movies.csv lacks the film '07'"),
        ({"ratings": "1,7,4,3\n"}, "ratings.csv has no header that names the columns userId"),
        ({"ratings": "userId,movieId,rating,Rating\n"}, "line 1: more than one column is called"),
        ({"movies": MOVIES + '8,"A\nB",War\n7,C,War\n'}, "line 6: the film '7' is listed twice"),
        ({"movies": MOVIES + '8,"A,War\n9,B,War\n'}, "movies.csv, line 4: .* quotation marks"),
        ({"movies": "\n"}, "movies.csv is empty"),
    ],
)
def test_the_reader_names_what_is_wrong(tmp_path, texts, message):
    with pytest.raises(ValueError, match=message):
        read_movielens(write_folder(tmp_path, **texts))


def test_a_file_must_be_there_exactly_once(tmp_path):
    with pytest.raises(ValueError, match=r"expected one movies\.csv in it, but found none"):
        read_movielens(tmp_path)
    (tmp_path / "old").mkdir()
    write_folder(tmp_path / "old")
    with pytest.raises(ValueError, match=r"but found .*movies\.csv, .*old/movies\.csv"):
        read_movielens(write_folder(tmp_path))


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_MIB", 1)
    with pytest.raises(ValueError, match=r"ratings\.csv is larger than the demo's limit of 1 MiB"):
        read_movielens(write_folder(tmp_path, RATINGS + "\n" * 2**20))
