# The head and the workers share this image, and so the Python patch version, as Ray requires.
FROM python:3.14-slim

# torch.compile needs a compiler, and KubeRay's health checks may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /source/
COPY lottery /source/lottery
COPY search /source/search
RUN pip install --no-cache-dir /source && rm -rf /source

# Where GKE mounts the GPU's driver.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64

RUN useradd --create-home --uid 1000 lottery
USER 1000
WORKDIR /home/lottery
