"""Selecting the queries that an error report shows, and finding their matches. Only the first draw is used."""

from dataclasses import dataclass

import numpy as np

from mdfe.inference.model_evaluation import ModelEvaluation


@dataclass(frozen=True)
class RankedMatch:
    item: int
    rank: int  # 1-based.
    similarity: float  # The cosine similarity, also with re-ranking.
    is_correct: bool


@dataclass(frozen=True)
class QueryResult:
    item: int
    ap: float
    top_matches: list[RankedMatch]
    first_true_match: RankedMatch
    first_false_match: RankedMatch | None  # None if the gallery has only the query's identity.


def select_worst_queries(evaluation: ModelEvaluation, count: int) -> list[int]:
    """Return the positions of up to `count` queries with an AP below 100, lowest first."""
    ap = _get_first_draw_ap(evaluation)
    return [position for position in np.argsort(ap, kind="stable")[:count].tolist() if ap[position] < 100]


def select_improved_queries(evaluation: ModelEvaluation, baseline: ModelEvaluation, count: int) -> list[int]:
    """Return the positions of up to `count` queries whose AP exceeds that of `baseline`, largest gain first."""
    gains = _get_first_draw_ap(evaluation) - _get_first_draw_ap(baseline)
    return [position for position in np.argsort(-gains, kind="stable")[:count].tolist() if gains[position] > 0]


def _get_first_draw_ap(evaluation: ModelEvaluation) -> np.ndarray:
    return evaluation.scores.ap[: len(evaluation.split.task.items.draws[0][0])]


def rank_gallery_for_queries(evaluation: ModelEvaluation, positions: list[int], top: int) -> dict[int, QueryResult]:
    """Rank the gallery for the queries at `positions`, each of which must have a true match."""
    if not positions:
        return {}
    items, ranker, sorted_positions = evaluation.split.task.items, evaluation.ranker, np.unique(positions)
    (query, gallery), (identities, cameras) = items.draws[0], items.label_codes
    queries = query[sorted_positions]
    euclidean = np.vstack([block for _, block in ranker.iter_euclidean_blocks(queries, gallery)])
    ranking = euclidean
    if evaluation.settings.rerank:
        ranking = np.vstack([block for _, block in ranker.iter_reranked_blocks(0, sorted_positions)])

    def find_result(row: int, position: int) -> QueryResult:
        is_correct = identities[gallery] == identities[queries[row]]
        columns = np.flatnonzero(~(is_correct & (cameras[gallery] == cameras[queries[row]])))
        columns = columns[np.argsort(ranking[row, columns], kind="stable")]

        def get_match(rank_index: int) -> RankedMatch:
            column = columns[rank_index]
            similarity = float(1 - euclidean[row, column] / 2)
            return RankedMatch(int(gallery[column]), rank_index + 1, similarity, bool(is_correct[column]))

        hits = is_correct[columns]
        return QueryResult(
            item=int(queries[row]),
            ap=float(evaluation.scores.ap[position]),
            top_matches=[get_match(index) for index in range(min(top, len(columns)))],
            first_true_match=get_match(int(hits.argmax())),
            first_false_match=None if hits.all() else get_match(int(hits.argmin())),
        )

    return {position: find_result(row, position) for row, position in enumerate(sorted_positions.tolist())}
