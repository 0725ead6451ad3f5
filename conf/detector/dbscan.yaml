# The sky paper's DBSCAN: flags samples outside every cluster.
name: dbscan
_target_: anomaly.detectors.dbscan.Dbscan
alternatives: [eps, count] # overriding one clears the other
eps: null # neighbourhood radius; null derives it from `count`
m: null # minimum samples within eps of a core point, including itself; null is 10, or fewer for small data sets
count: null # number of samples to flag; null is 2%
pca: null # fraction of the variance to keep by PCA, such as 0.95; null disables PCA
exclude_overlaps: true # do not use overlapping samples as neighbours
