# A simulated Planck sky with injected anomalies.
defaults: [sky, _self_]
name: sky_demo
_target_: anomaly.sky.demo.DemoSky

nside: null # HEALPix resolution; null is 256
anomalies: null # number of anomalies to inject; null depends on nside
