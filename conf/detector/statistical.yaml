# The sky paper's statistical test: flags samples with several extreme features.
name: statistical
_target_: anomaly.detectors.statistical.Statistical
alternatives: [q, count] # overriding one clears the other
q: null # probability mass of each feature's central interval, from 0.5 to 1; null derives it from `count`
k: null # number of features that must lie outside their interval; null is 1/32 of them
count: null # number of samples to flag; null is 2%
pca: null # fraction of the variance to keep by PCA, such as 0.95; null disables PCA
