import torch
from test_kernels import unit
from torch.nn.functional import normalize

from flint_colbert.plaid.kmeans import find_centroids, kmeans
from flint_colbert.plaid.nearest import Regions, nearest


def clustered(count):
    torch.manual_seed(0)
    return normalize(unit(50, 32)[torch.randint(50, (count,))] + 0.8 * unit(count, 32), dim=1)


def closeness(points, centroids, codes):
    return float((points * centroids[codes]).sum(dim=1).mean())


def test_regions_find_the_nearest_centroid_or_one_as_good():
    points, centroids = clustered(6000).split([2000, 4000])
    exact, found = nearest(points, centroids), Regions(centroids, normalize(kmeans(centroids, 32, 8)))(points)
    assert exact.tolist() == (points @ centroids.T).argmax(dim=1).tolist()
    assert (found == exact).float().mean() > 0.9
    assert closeness(points, centroids, exact) - closeness(points, centroids, found) < 0.003


def test_centroids_found_by_region_are_as_good_as_flat_ones():
    points = clustered(20_000)
    regional, flat = find_centroids(points, 1024, 4), normalize(kmeans(points, 1024, 4))
    assert regional.shape == flat.shape
    ours, theirs = (closeness(points, centroids, nearest(points, centroids)) for centroids in (regional, flat))
    assert ours > theirs - 0.005
