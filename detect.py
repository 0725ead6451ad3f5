from anomaly.cli import detect

if __name__ == "__main__":
    detect()
