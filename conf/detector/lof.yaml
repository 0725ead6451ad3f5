# Local outlier factor: scores samples by their density relative to their neighbours'.
name: lof
_target_: anomaly.detectors.lof.LocalOutlierFactor
n_neighbors: null # neighbours that define the local density; null is 20, or fewer for small data sets
count: null # number of samples to flag; null is 2%
pca: null # fraction of the variance to keep by PCA, such as 0.95; null disables PCA
exclude_overlaps: true # do not use overlapping samples as neighbours
