"""SciPy and scikit-learn give NumPy's answers on our arrays."""

import numpy as np
import pytest
import scipy.fft
import scipy.stats
import sklearn
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import envoi.array_api as xp


@pytest.fixture(autouse=True)
def default_device(device, monkeypatch):
    monkeypatch.setenv("ENVOI_DEVICE", device)


def assert_same(ours, theirs, device):
    assert ours.device == device
    np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    "estimator",
    [PCA(3, svd_solver="full"), PCA(3, svd_solver="covariance_eigh"), LinearDiscriminantAnalysis()],
    ids=["pca-svd", "pca-eigh", "lda"],
)
def test_scikit_learn(device, estimator):
    samples, labels = make_classification(200, 8, n_informative=5, n_redundant=0, random_state=0)
    samples = samples.astype(np.float32)
    expected = sklearn.clone(estimator).fit(samples, labels)
    with sklearn.config_context(array_api_dispatch=True):
        ours = xp.asarray(samples)
        fitted = sklearn.clone(estimator).fit(ours, xp.asarray(labels))
        assert_same(fitted.transform(ours), expected.transform(samples), device)
        if hasattr(fitted, "predict"):
            assert_same(fitted.predict(ours), expected.predict(samples), device)


@pytest.mark.parametrize(
    "function",
    [
        *(scipy.stats.skew, scipy.stats.zscore, scipy.stats.gmean, scipy.stats.entropy),
        lambda x: scipy.stats.ttest_ind(x[:, :20], x[:, 20:], axis=1).pvalue,
        lambda x: scipy.stats.pearsonr(x[0], x[1]).statistic,
        *(scipy.fft.rfft, scipy.fft.fftn, scipy.fft.dct, scipy.fft.fftshift),
    ],
    ids=lambda function: function.__name__,
)
def test_scipy(device, function):
    values = np.random.default_rng(0).gamma(2, size=(6, 40)).astype(np.float32)
    assert_same(function(xp.asarray(values)), function(values), device)
