# The Hubble paper's ranking: the distance to the R-th nearest sample.
name: neighbor
_target_: anomaly.detectors.neighbor.Neighbor
R: null # rank of the neighbour whose distance is the score; null is 10, or fewer for small data sets
count: null # number of samples to flag; null is 2%
weights: entropy # weighting of grouped descriptors: entropy or inverse (1/entropy)
pca: null # fraction of the variance to keep by PCA, such as 0.95; null disables PCA
exclude_overlaps: true # do not use overlapping samples as neighbours
exact_up_to: 20000 # above this sample count, earth mover's scores outside the top may be upper bounds (`score_is_bound`)
approximate: false # use a nearly linear-time Euclidean search above exact_up_to samples
