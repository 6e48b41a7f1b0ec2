# fabci with compilers, MPIs, OpenSSH and Slurm. From the top of the checkout:
#
#     docker build -f docker/Dockerfile -t fabci .

ARG BASE=debian:12

FROM ${BASE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

# A stage of its own, so that a change to fabci does not install the packages again.
FROM python AS fabci
COPY . /src
WORKDIR /src
RUN PYTHONPATH=ci python3 docker/packages.py > /packages \
    && python3 -m venv /opt/fabci \
    && pip="/opt/fabci/bin/pip install --no-cache-dir -c constraints.txt" \
    && $pip hatchling \
    && $pip --no-build-isolation '.[coverage,pytest]'

FROM python
COPY --from=fabci /packages /usr/local/share/fabci/packages
# The packages make keys as they are installed. Those go in the same step, and reach no layer.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs -a /usr/local/share/fabci/packages \
        apt-get install -y --no-install-recommends \
    && rm -rf /etc/ssh/ssh_host_* /etc/munge/munge.key /var/lib/apt/lists/* \
    && apt-get clean
COPY --from=fabci /opt/fabci /opt/fabci
COPY docker/cluster.sh /usr/local/bin/fabci-cluster

# sshd refuses a locked account. With the password *, it is not locked and no password fits.
ARG UID=1000
RUN useradd --create-home --non-unique --uid "${UID}" --password '*' --shell /bin/bash fabci \
    && ln -s /opt/fabci/bin/fabci /opt/fabci/bin/inv /opt/fabci/bin/nox /usr/local/bin/

ENV LANG=C.UTF-8
USER fabci
WORKDIR /home/fabci
CMD ["bash"]
