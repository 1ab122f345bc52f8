# Alert rules for `osd-netctl watch` and for a daemon that embeds osd-net.
# The watch has confirmed each verdict already, so the waits here are short.
groups:
  - name: osd-net
    rules:
      - alert: OsdNetBadPath
        expr: count by (instance, host, network, verdict) (osd_net_path_verdict{verdict!~"ok|unreachable"}) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} is {{ $labels.verdict }} on the {{ $labels.network }} network"
          description: "OSDs with that verdict: {{ $value }}. The log of the watch on {{ $labels.instance }} has the details."

      # An OSD that is down is unreachable too, and Ceph reports that itself. So this waits for a whole host, and for
      # longer than a reboot takes.
      - alert: OsdNetHostUnreachable
        expr: >-
          count by (instance, host, network) (osd_net_path_verdict{verdict="unreachable",host!=""})
          == count by (instance, host, network) (osd_net_path_verdict)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No OSD of {{ $labels.host }} answers on the {{ $labels.network }} network"

      # Ceph does not notice a port that only its clients cannot reach.
      - alert: OsdNetOsdUnreachable
        expr: osd_net_path_verdict{verdict="unreachable"} and ignoring (verdict) osd_net_path_osd_up == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "osd.{{ $labels.osd }} is up, but does not answer on the {{ $labels.network }} network"

      - alert: OsdNetWatchHasNoMonitor
        expr: osd_net_watch_monitor_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The watch on {{ $labels.instance }} reaches no monitor, so its verdicts may be out of date"

      - alert: OsdNetPeerFailing
        expr: count by (peer, network) (osd_net_peer_failing == 1) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "osd.{{ $labels.peer }} answers no heartbeats on the {{ $labels.network }} network"
          description: "OSDs that miss it: {{ $value }}."
