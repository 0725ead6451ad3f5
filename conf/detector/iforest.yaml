# Isolation forest: scores samples by how few random splits isolate them.
name: iforest
_target_: anomaly.detectors.iforest.IsolationForest
trees: 200 # number of trees
seed: 0 # seed of the subsamples and splits
count: null # number of samples to flag; null is 2%
pca: null # fraction of the variance to keep by PCA, such as 0.95; null disables PCA
