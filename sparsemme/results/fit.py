"""The result of a fit. Each method hands over to the module that does the work."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.control import Control
from sparsemme.errors import InputError, choose, unknown
from sparsemme.inference import bootstrap, hypotheses, parameters, robust, small_sample
from sparsemme.inference.posterior import Posterior
from sparsemme.io.files import FilePath
from sparsemme.lazy import lazy
from sparsemme.model.layout import Layout
from sparsemme.results import (
    components,
    contrasts,
    explained,
    genetics,
    intervals,
    marginal,
    markers,
    plots,
    prediction,
    refitting,
    storage,
)
from sparsemme.results.estimates import Estimates, Uncertainty
from sparsemme.results.sections import Summary
from sparsemme.results.summary import listed_effects, summarise

Tabular: TypeAlias = pd.Series | pd.DataFrame


class Fit:
    """A fitted linear mixed model. Print it for a summary."""

    def __init__(self, layout: Layout, estimates: Estimates, uncertainty: Uncertainty) -> None:
        self.layout, self.estimates, self.uncertainty = layout, estimates, uncertainty
        self.loglik: float = estimates.loglik
        self.nobs: int = estimates.nobs
        self.converged: bool = estimates.converged
        self.singular: bool = bool(estimates.boundary)
        self.evaluations: int = estimates.evaluations
        self.aic: float = 2 * estimates.parameters - 2 * self.loglik
        self.bic: float = math.log(self.nobs) * estimates.parameters - 2 * self.loglik

    def summary(self) -> Summary:
        """The estimates, for a terminal or a notebook."""
        return summarise(self)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def history(self) -> pd.DataFrame:
        """A row an iteration: log-likelihood, predicted gain, and factorisations so far."""
        table = pd.DataFrame(self.estimates.history, columns=["loglik", "gain", "evaluations"])
        return table.astype({"evaluations": int}).rename_axis("iteration")

    def plot(self, kind: str = "residuals", ax: Any = None, **options: Any) -> Any:
        """A matplotlib figure: residuals, qq, caterpillar, profile, convergence, means or trend."""
        return plots.plot(self, kind, ax, options)

    def save(self, path: FilePath, *, reliability: bool = True) -> None:
        """Write what summaries and prediction need, but not the rows, for `sparsemme.load`."""
        storage.save(self, path, reliability)

    # Fixed effects

    @property
    def aliased(self) -> list[str]:
        """The fixed effects that others explain, and which are left out."""
        pairs = zip(self.layout.codings, self.estimates.kept, strict=True)
        return self.layout.fixed_names([np.delete(np.arange(c.size), kept) for c, kept in pairs])

    def fixed_effects(self, df: str | None = None, *, cluster: str | None = None) -> pd.DataFrame:
        """`estimate` and `se` by coefficient.

        With df="satterthwaite" or "kenward-roger", or with a column of clusters for robust
        standard errors, also `df`, `t` and `p`.
        """
        index = pd.Index(self.fixed_names, name="coefficient")
        if df is not None or cluster is not None:
            return contrasts.t_tests(self, self.unit_rows, index, df, cluster)
        values = np.column_stack([self.beta[self.kept], self.uncertainty.fixed_errors])
        return pd.DataFrame(values, index, components.ESTIMATE_AND_SE, copy=False)

    def fixed_covariance(self, *, cluster: str | None = None) -> pd.DataFrame:
        """The covariance matrix of the fixed effects: the model's, or a cluster-robust one."""
        if cluster is None:
            matrix = self.uncertainty.fixed_covariance(self.unit_rows)
        else:
            pulls = robust.influences(self.posterior, self.unit_rows, cluster)
            matrix = np.inner(pulls, pulls)
        return pd.DataFrame(matrix, self.fixed_names, self.fixed_names)

    def anova(self, type: int = 3, df: str | None = "satterthwaite") -> pd.DataFrame:
        """`F`, `num_df`, `den_df` and `p` by term; for method="anova", the one-way table."""
        if self.estimates.moments:
            return contrasts.one_way_table(self.estimates.moments)
        return hypotheses.anova(self.posterior, self.beta, type, small_sample.method_named(df))

    def contrast(
        self,
        weights: Any,
        df: str | None = "satterthwaite",
        *,
        joint: bool = False,
        level: float = 0.95,
    ) -> Tabular:
        """Tests of weighted sums of the fixed effects: each one, or with `joint` all at once.

        `weights` is a dict by coefficient, a dict of those, a table or a matrix.
        """
        return contrasts.contrast(self, weights, df, joint, level)

    def marginal_means(
        self,
        factor: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        trait: str | None = None,
        df: str | None = "satterthwaite",
        adjust: str = "tukey",
        level: float = 0.95,
    ) -> marginal.MarginalMeans:
        """`means` and their pairwise `contrasts`, adjusted by "tukey", "holm" or "none".

        Other factors are averaged with equal weights. Covariates are at their means, or `at`.
        """
        return marginal.marginal_means(self, factor, by, at or {}, trait, df, adjust, level)

    # Variances

    def covariances(self) -> dict[str, pd.DataFrame]:
        """The covariance matrix of each random term, and of the residual."""
        return components.labelled(self.estimates.covariances, self.estimates.labels)

    def variance_components(self) -> pd.DataFrame:
        """A row for each variance, covariance and correlation parameter, with its `se`."""
        return self.components.table()

    def correlations(self, term: str | None = None) -> pd.DataFrame:
        """The correlation of each pair of a term's coefficients, or the residual's, with its se."""
        if term is not None and term not in self.estimates.labels:
            raise unknown("term", term, self.estimates.labels)
        return self.components.correlations(term or genetics.genetic_term(self, None))

    def derive(self, function: Callable[[dict[str, pd.DataFrame]], Any]) -> Tabular:
        """A function of what `covariances()` returns, with its delta-method standard error."""
        return self.components.derive(function)

    def icc(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        level: float = 0.95,
        method: str | None = None,
    ) -> Tabular:
        """The share of a record's variance that is due to some random terms, by default all."""
        return explained.icc(self, terms, level, method)

    def r_squared(self) -> Tabular:
        """The `marginal` share explained by fixed effects, and the `conditional` one by all."""
        return explained.r_squared(self)

    @property
    def moments(self) -> pd.Series:
        """For method="anova": sums of squares, mean squares and the untruncated estimates."""
        if not self.estimates.moments:
            raise InputError("moments come from a fit with method='anova'")
        return pd.Series(self.estimates.moments)

    # Random effects

    def random_effects(self, term: str | None = None, se: bool | str = False) -> pd.DataFrame:
        """The BLUPs by level, a column a coefficient.

        se="prediction" (or True) adds a column `<coefficient>_se` with the standard deviation of
        the prediction error. se="conditional" takes the fixed effects as known, as lme4 does.
        """
        found = self.layout.term(term)
        values, columns = self.estimates.effects[found.name], found.coefficients
        if se:
            kind = choose("se", "prediction" if se is True else se, ["prediction", "conditional"])
            blocks = self.uncertainty.effect_errors(found.name, kind == "prediction")
            values = np.column_stack([values, np.sqrt(np.maximum(blocks.diagonal(0, 1, 2), 0.0))])
            columns = [*columns, *(f"{name}_se" for name in columns)]
        index = self.layout.levels[found.name].rename(found.spec.group)
        return pd.DataFrame(values, index, columns, copy=True)

    def breeding_values(
        self,
        term: str | None = None,
        *,
        at: Any = None,
        total: bool = False,
        reliability: bool | str = True,
    ) -> pd.DataFrame:
        """`ebv`, `pev`, `reliability` and `inbreeding` for every member of the relationship.

        With several coefficients the index is id and coefficient. For a random regression, `at` is
        a table of covariates and gives the value at each row, or with `total` their sum.
        Reliability is 1 - pev / ((1 + F) variance); "unadjusted" leaves out 1 + F, and False
        spares the work of `pev` altogether.
        """
        name = genetics.genetic_term(self, term)
        return genetics.breeding_values(self, name, at, total, reliability)

    def heritability(
        self, term: str | None = None, *, at: Any = None, multiple: float | None = None
    ) -> Tabular:
        """The genetic share of the phenotypic variance, by trait and by row of `at`.

        The genetic variance is `multiple` times the term's: by default 4 for sires, else 1.
        """
        return genetics.share_of_variance(self, genetics.genetic_parts(self, term, multiple), at)

    def repeatability(self, terms: Sequence[str] | None = None, *, at: Any = None) -> Tabular:
        """The share of some terms; by default the genetic one and those on the same animals."""
        names = terms or genetics.permanent_terms(self, genetics.genetic_term(self, None))
        return genetics.share_of_variance(self, {self.layout.term(n).name: 1.0 for n in names}, at)

    def variance(self, term: str | None = None, *, at: Any = None) -> Tabular:
        """The variance that a term adds to a record, by trait and by row of `at`."""
        parts = genetics.genetic_parts(self, term, 1.0)
        return genetics.share_of_variance(self, parts, at, whole=False)

    def marker_effects(self, term: str | None = None) -> pd.DataFrame:
        """By marker, the `effect` of one more copy of its `allele`; or a column a coefficient."""
        return markers.marker_effects(self, genetics.genetic_term(self, term))

    def genomic_values(self, genotypes: Any, term: str | None = None) -> pd.DataFrame:
        """The `ebv` of newly genotyped animals, from markers and alleles matched by name."""
        return markers.genomic_values(self, genetics.genetic_term(self, term), genotypes)

    # Rows

    def fitted(self) -> Tabular:
        """Fixed and random effects and offset, for each row given; a column a trait if several."""
        return self._by_row(self.posterior.model.response - self.errors, "fitted")

    def residuals(self) -> Tabular:
        """The response less the fitted values."""
        return self._by_row(self.errors, "residual")

    def predict(
        self,
        new: Any,
        random: bool | str | Sequence[str] = True,
        se: bool = False,
        *,
        interval: str | None = None,
        level: float = 0.95,
    ) -> Tabular:
        """A prediction for each new row, with all, none or the named random terms.

        A level that the fit did not have contributes zero. A row that is incomplete, or that the
        design cannot estimate, gets NaN. With `se`, a table of `estimate` and `se`. An `interval`,
        "confidence" for the mean or "prediction" for a new record, adds `lower` and `upper`.
        """
        return prediction.predict(self, new, random, se, interval, level)

    # Resampling and intervals

    def confint(
        self,
        method: str = "wald",
        level: float = 0.95,
        parameters: Sequence[str] | None = None,
        *,
        n: int = 1000,
        executor: Executor | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """`lower` and `upper` by parameter: "wald", "profile", or "bootstrap" with `n` draws."""
        return intervals.confint(self, method, level, parameters, n, executor, seed)

    def simulate(self, n: int | None = None, seed: int | None = None) -> Tabular:
        """A response drawn from the fitted model, with new random effects; or `n`, in columns."""
        seed = self._seed(seed, 1 if n is None else n)
        model, draws = self.posterior.model, []
        for index in range(n or 1):
            change = bootstrap.draw(self.posterior, seed, index) - model.problem.y
            response = model.response + change / model.row_scale
            draws.append(self._by_row(response, self.layout.traits[0]))
        return draws[0] if n is None else pd.concat(draws, axis=1, keys=range(n))

    def bootstrap(
        self, n: int, executor: Executor | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """The estimates from refitting `n` simulated responses, a row each.

        A seed gives the same draws with any executor and any number of workers.
        """
        posterior = self.posterior
        names = [*self.fixed_names, *parameters.smooth(posterior.model, posterior.point.phi)]
        draws = bootstrap.bootstrap(posterior, n, self._seed(seed, n), executor)
        return pd.DataFrame(draws, columns=names)

    def refit(self, response: Any) -> Fit:
        """The same model and analysis for a new response, with a value for each row given."""
        return Fit(*refitting.refit(self.posterior, response))

    # What the modules above share

    @property
    def is_live(self) -> bool:
        """Whether the fit has its training rows, which a loaded one has not."""
        return isinstance(self.uncertainty, Posterior)

    @property
    def posterior(self) -> Posterior:
        if not isinstance(self.uncertainty, Posterior):
            raise InputError("this needs the training rows, which a saved fit lacks: fit again")
        return self.uncertainty

    @lazy
    def summary_df(self) -> Floats | None:
        """Satterthwaite's df for the effects that the summary lists, if they cost little."""
        if isinstance(self.uncertainty, storage.Stored):
            return self.uncertainty.summary_df
        rows = self.unit_rows[listed_effects(self)[0]]
        if not (self.converged and small_sample.is_cheap(self.posterior, rows.shape[0])):
            return None
        table = small_sample.t_table(self.posterior, self.beta, rows, "satterthwaite")
        return np.asarray(table["df"])

    @lazy
    def by_ml(self) -> Fit:
        return self if self.estimates.method == "ml" else Fit(*refitting.by_ml(self.posterior))

    @lazy
    def components(self) -> components.Components:
        return components.Components(self.estimates, *self.uncertainty.spreads)

    @lazy
    def fixed_names(self) -> list[str]:
        return self.layout.fixed_names(self.estimates.kept)

    @lazy
    def beta(self) -> Floats:
        """The fixed effects for every trait's columns of X, with zero where aliased."""
        return np.concatenate(self.estimates.beta)

    @lazy
    def kept(self) -> Ints:
        """The places in `beta` that are not aliased."""
        firsts = np.cumsum([0, *map(len, self.estimates.beta[:-1])])
        pairs = zip(self.estimates.kept, firsts, strict=True)
        return np.concatenate([own + first for own, first in pairs])

    @lazy
    def unit_rows(self) -> Sparse:
        """Each kept fixed effect as a function of `beta`."""
        return scipy.sparse.eye_array(len(self.beta), format="csr")[self.kept]

    @lazy
    def errors(self) -> Floats:
        """The residuals of the problem's rows, in the response's units."""
        model, x = self.posterior.model, self.posterior.point.solution.x
        scaled = model.problem.y - model.problem.design.times(x[None])[0]
        return np.asarray(scaled / model.row_scale)

    def _by_row(self, values: Floats, name: str) -> Tabular:
        """Values of the problem's rows under the table's index, NaN where a row was dropped."""
        model = self.posterior.model
        table = np.full((model.table.size, len(model.fixed)), np.nan)
        for trait, rows in enumerate(model.stack.rows):
            table[rows, trait] = values[model.stack.span(trait)]
        if table.shape[1] == 1:
            return pd.Series(table[:, 0], model.table.index, name=name)
        return pd.DataFrame(table, model.table.index, self.layout.traits)

    def _seed(self, seed: int | None, draws: int) -> int:
        if not isinstance(draws, int | np.integer) or draws < 1:
            raise InputError(f"n must be a whole number of at least 1, not {draws!r}")
        return self.posterior.control.seed if seed is None else Control(seed=seed).seed
