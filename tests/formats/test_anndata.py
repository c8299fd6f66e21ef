"""AnnData's encodings and the matrices of 10x Genomics, against anndata and SciPy."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from h5feed import Error
from tests.data.inprocess import InProcess
from tests.formats.served import field, info, labels, same, served

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:Variable names are not unique"),
]
GENES = [f"g{number}" for number in range(30)]
FORMS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix}


def shuffled(names, seed):
    return np.random.default_rng(seed).permutation(names).tolist()


def counts(seed, genes):
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 99, (9 + seed, genes)) * (rng.random((9 + seed, genes)) < 0.4)).astype(
        "f4"
    )


def write(folder, seed, genes=GENES, form="dense", obs=None, index=object, **options):
    x = FORMS[form](counts(seed, len(genes)))
    cells = pd.Index([f"c{seed}-{n}" for n in range(x.shape[0])], dtype=index)
    data = anndata.AnnData(x, pd.DataFrame(obs, cells), pd.DataFrame(index=pd.Index(genes)))
    data.var.index = pd.Index(genes, dtype=index)
    data.layers["spliced"] = 2 * x
    data.raw = data[:, ::-1].copy()
    data.obsm["pca"] = counts(seed, len(genes)) + 1
    data.obsm["proteins"] = pd.DataFrame(counts(seed, 2), cells, shuffled(["p", "q"], seed))
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(folder / f"{seed}.h5ad", convert_strings_to_categoricals=False, **options)
    return folder / f"{seed}.h5ad"


def frames(files, path="X"):
    """Each file's matrix under its genes' names, which pandas then aligns."""
    read = list(map(anndata.read_h5ad, files))
    if path == "raw/X":
        return pd.concat([data.raw.to_adata().to_df() for data in read])
    return pd.concat([data.to_df(path.partition("/")[2] or None) for data in read])


def column(files, name):
    return pd.concat([anndata.read_h5ad(file).obs[name] for file in files])


def listed(series):
    return [None if pd.isna(value) else value for value in series]


@pytest.fixture(scope="module", params=FORMS)
def permuted(request, tmp_path_factory):
    folder, form = tmp_path_factory.mktemp("genes"), request.param
    return [
        write(folder, 1, shuffled(GENES, 1), form),
        write(folder, 2, shuffled(GENES, 2), form, compression="gzip"),
        write(folder, 3, shuffled(GENES, 1), form, index="string"),
        write(folder, 4, shuffled(GENES, 4), form, index="string"),
    ]


@pytest.mark.parametrize("path", ["X", "layers/spliced", "raw/X"])
def test_genes_are_aligned_with_the_first_files(permuted, path):
    wanted = frames(permuted, path)
    same(field(permuted, path), wanted.to_numpy())
    assert list(info(permuted, path).columns) == list(wanted.columns)
    same(field(permuted, path, select="3:20:2"), wanted.to_numpy()[:, 3:20:2])
    assert list(info(permuted, path, select="3:20:2").columns) == list(wanted.columns[3:20:2])


@pytest.mark.parametrize("names", [["g7", "g29", "g0"], ["g3"], "g3"])
def test_genes_are_picked_by_name(permuted, names):
    same(field(permuted, "X", column=names), frames(permuted)[names].to_numpy())


def test_genes_are_aligned_in_windows_and_under_a_cast(permuted):
    got = served(permuted, window=3, fields={"x": {"path": "X", "dtype": "int16"}})["x"]
    parts = [frames([file])[frames(permuted).columns].to_numpy("i2") for file in permuted]
    same(got, np.stack([part[n : n + 3] for part in parts for n in range(len(part) - 2)]))


def test_an_embedding_as_wide_as_the_genes_is_not_aligned(permuted):
    wanted = np.concatenate([anndata.read_h5ad(file).obsm["pca"] for file in permuted])
    same(field(permuted, "obsm/pca"), wanted)


@pytest.mark.parametrize("names", [None, ["g7", "g29", "g0"]])
def test_sparse_batches_are_aligned(tmp_path, names):
    files = [write(tmp_path, seed, shuffled(GENES, seed), "csr") for seed in (1, 2)]
    table = {"path": "X", "sparse": True} | ({"column": names} if names else {})
    wanted = frames(files)[names or slice(None)].to_numpy()[::-1]
    with InProcess(files, fields={"x": table}) as dataset:
        batch = dataset.batch(range(len(dataset))[::-1])
    arrays = batch["x_data"], batch["x_indices"], batch["x_indptr"]
    same(scipy.sparse.csr_matrix(arrays, wanted.shape).toarray(), wanted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("others", [GENES[5:], [*GENES[:-1], "new"], [*GENES, "new"]])
def test_other_genes_are_refused_until_a_default_is_given(tmp_path, form, others):
    files = [write(tmp_path, 1, GENES, form), write(tmp_path, 2, shuffled(others, 0), form)]
    with pytest.raises(Error, match=r"(?s)2\.h5ad.*column.*default"):
        field(files, "X")
    names = ["g29", "g1", "g9"]
    if not {*names} <= {*others}:
        with pytest.raises(Error, match=r"2\.h5ad"):
            field(files, "X", column=names)
    wanted = frames(files)[names].fillna(0).to_numpy()
    same(field(files, "X", column=names, default=0), wanted)


@pytest.mark.parametrize("form", FORMS)
def test_repeated_gene_names_are_served_only_by_position(tmp_path, form):
    genes = ["a", "b", "a", "c"]
    files = [write(tmp_path, seed, genes, form) for seed in (1, 2)]
    same(field(files, "X"), np.concatenate([counts(1, 4), counts(2, 4)]))
    with pytest.raises(Error, match=r'(?s)(?=.*1\.h5ad)(?=.*"a")'):
        field(files, "X", column=["c", "a"])
    with pytest.raises(Error, match=r"3\.h5ad"):
        field([*files, write(tmp_path, 3, genes[::-1], form)], "X")


def nullable(seed):
    rng, size = np.random.default_rng(seed), 9 + seed

    def with_gaps(values, dtype):
        array = pd.array(values, dtype)
        array[rng.permutation(size)[:3]] = pd.NA
        return array

    kinds = shuffled(["B", "T", "NK", f"only{seed}"], seed)
    return {
        "age": with_gaps(rng.integers(0, 99, size), "Int32"),
        "reads": with_gaps(rng.integers(1 << 30, 1 << 40, size), "Int64"),
        "sick": with_gaps(rng.random(size) < 0.5, "boolean"),
        "donor": pd.array([f"d{n}" for n in rng.integers(0, 3, size)], "string"),
        "site": with_gaps([f"é{n}" for n in rng.integers(0, 3, size)], "string"),
        "kind": pd.Categorical(rng.choice([*kinds, None], size), kinds),
        "tissue": pd.Categorical(rng.choice(kinds, size), pd.Index(kinds, dtype="string")),
    }


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    return [write(folder, seed, obs=nullable(seed), index="string") for seed in (1, 2)]


@pytest.mark.parametrize("name", ["age", "reads", "sick"])
def test_masked_numbers_are_nan(masked, name):
    wanted = column(masked, name).to_numpy(float, na_value=np.nan)
    np.testing.assert_array_equal(served(masked, fields=["obs/*"])[name], wanted)


def test_nullable_text_and_a_nullable_index_are_text(masked):
    got = served(masked, fields=["obs/*"])
    assert got["donor"] == column(masked, "donor").tolist()
    assert got["site"] == column(masked, "site").fillna("").tolist()
    assert field(masked, "obs/_index") == column(masked, "site").index.tolist()
    assert labels(masked, "obs/site", categorical=True) == listed(column(masked, "site"))


@pytest.mark.parametrize("name", ["kind", "tissue"])
def test_categories_mean_the_same_in_all_files(masked, name):
    assert labels(masked, f"obs/{name}") == listed(column(masked, name))


def test_where_tests_the_values_that_are_served(masked):
    ages = column(masked, "age").to_numpy(float, na_value=np.nan)
    got = served(masked, fields=["obs/age"], where={"age": {"max": 60}})["age"]
    np.testing.assert_array_equal(got, ages[ages <= 60])


def test_a_column_may_be_nullable_in_only_some_files(tmp_path):
    plain = {"age": np.arange(11, dtype="i4"), "donor": np.array(["d"] * 11, object)}
    files = [write(tmp_path, 1, obs=nullable(1)), write(tmp_path, 2, obs=plain)]
    for order in (files, files[::-1]):
        wanted = column(order, "age").to_numpy(float, na_value=np.nan)
        np.testing.assert_array_equal(field(order, "obs/age"), wanted)
        assert field(order, "obs/donor") == column(order, "donor").tolist()


def test_a_path_to_the_codes_has_one_meaning_too(masked):
    same(field(masked[0], "obs/kind/codes"), column(masked[:1], "kind").cat.codes.values)
    assert labels(masked, "obs/kind/codes") == listed(column(masked, "kind"))


def test_a_mask_of_another_length_is_refused(tmp_path):
    path = write(tmp_path, 1, obs=nullable(1))
    with h5py.File(path, "r+") as file:
        del file["obs/age/mask"]
        file["obs/age/mask"] = np.zeros(4, bool)
    with pytest.raises(Error, match=r"(?s)(?=.*1\.h5ad)(?=.*mask)"):
        field(path, "obs/age")


def as_0_7(file, x, genes, kind):
    """The codes are an array, whose attribute refers to their categories."""
    text = h5py.string_dtype()
    for name, index in (("obs", [f"c{n}" for n in range(len(x))]), ("var", genes)):
        group = file.create_group(name)
        group["_index"] = np.array(index, text)
        group.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
        group.attrs.update(
            {"_index": "_index", "column-order": np.array(["kind"] * (name == "obs"), text)}
        )
    file["X"], file["obs/kind"] = x, kind.codes
    file["obs/__categories/kind"] = np.array(kind.categories, text)
    file["obs/__categories/kind"].attrs["ordered"] = False
    file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref


def as_0_6(file, x, genes, kind):
    """The frames are compound arrays, and the categories lie under `uns`."""
    cells = np.array([f"c{n}" for n in range(len(x))], "S")
    file["obs"] = np.rec.fromarrays([cells, kind.codes], names="index,kind")
    file["var"] = np.rec.fromarrays([np.array(genes, "S")], names="index")
    file["uns/kind_categories"] = np.array(kind.categories, "S")
    matrix = scipy.sparse.csr_matrix(x)
    file.update({f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
    file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=x.shape)


def write_old(folder, seed, encode):
    with h5py.File(folder / f"{seed}.h5ad", "w") as file:
        encode(file, counts(seed, 30), shuffled(GENES, seed), nullable(seed)["kind"])
    return folder / f"{seed}.h5ad"


@pytest.mark.parametrize(
    ("encode", "path", "keys"), [(as_0_7, "obs/kind", {}), (as_0_6, "obs", {"column": "kind"})]
)
def test_old_encodings_are_read_as_anndata_reads_them(tmp_path, encode, path, keys):
    files = [write_old(tmp_path, seed, encode) for seed in (1, 2)]
    assert labels(files, path, **keys) == listed(column(files, "kind"))
    same(field(files, "X"), frames(files).to_numpy())


def test_old_and_new_categories_go_together(tmp_path):
    files = [write_old(tmp_path, 1, as_0_7), write(tmp_path, 2, obs=nullable(2))]
    for order in (files, files[::-1]):
        assert labels(order, "obs/kind") == listed(column(order, "kind"))


def test_a_reference_to_no_categories_is_refused(tmp_path):
    path = write_old(tmp_path, 1, as_0_7)
    with h5py.File(path, "r+") as file:
        file["obs/kind"].attrs["categories"] = h5py.Reference()
    with pytest.raises(Error, match=r"(?s)(?=.*1\.h5ad)(?=.*categories)"):
        field(path, "obs/kind")


@pytest.mark.parametrize(
    ("group", "ids", "symbols"),
    [("matrix", "features/id", "features/name"), ("GRCh38", "genes", "gene_names")],
)
def test_the_genes_of_10x_are_aligned(tmp_path, group, ids, symbols):
    files, wanted = [tmp_path / "1.h5", tmp_path / "2.h5"], []
    for seed, path in enumerate(files):
        genes, matrix = shuffled(GENES, seed), scipy.sparse.csc_matrix(counts(seed, 30).T)
        arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
        arrays |= {ids: np.array(genes, "S"), "barcodes": np.arange(9 + seed).astype("S")}
        arrays[symbols] = np.array([gene[:2].upper() for gene in genes], "S")
        with h5py.File(path, "w") as file:
            file.create_group(group).update(arrays)
        wanted.append(pd.DataFrame(matrix.T.toarray(), columns=genes))
    same(field(files, group), pd.concat(wanted).to_numpy())
    same(field(files, group, column=["g9", "g2"]), pd.concat(wanted)[["g9", "g2"]].to_numpy())
