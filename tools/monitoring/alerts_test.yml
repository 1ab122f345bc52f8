# `promtool test rules` runs these.
rule_files: [alerts.yml]
tests:
  - name: a lossy host raises one alert, which ends with the repair
    interval: 1m
    input_series:
      - series: osd_net_path_verdict{instance="w",osd="1",host="a",network="cluster",verdict="lossy"}
        values: 1x5 stale
      - series: osd_net_path_verdict{instance="w",osd="2",host="a",network="cluster",verdict="lossy"}
        values: 1x5 stale
      - series: osd_net_path_verdict{instance="w",osd="3",host="b",network="cluster",verdict="ok"}
        values: 1x20
    alert_rule_test:
      - { eval_time: 30s, alertname: OsdNetBadPath }
      - eval_time: 2m
        alertname: OsdNetBadPath
        exp_alerts:
          - exp_labels: { severity: warning, instance: w, host: a, network: cluster, verdict: lossy }
            exp_annotations:
              summary: a is lossy on the cluster network
              description: "OSDs with that verdict: 2. The log of the watch on w has the details."
      - { eval_time: 7m, alertname: OsdNetBadPath }

  - name: one OSD that is down raises nothing, and one that is up or a whole host does
    interval: 1m
    input_series:
      - series: osd_net_path_verdict{instance="w",osd="1",host="a",network="public",verdict="unreachable"}
        values: 1x20
      - series: osd_net_path_verdict{instance="w",osd="2",host="a",network="public",verdict="ok"}
        values: 1x20
      - series: osd_net_path_verdict{instance="w",osd="3",host="b",network="public",verdict="unreachable"}
        values: 1x20
      - series: osd_net_path_osd_up{instance="w",osd="1",host="a",network="public"}
        values: 0x20
      - series: osd_net_path_osd_up{instance="w",osd="3",host="b",network="public"}
        values: 1x20
    alert_rule_test:
      - eval_time: 15m
        alertname: OsdNetOsdUnreachable
        exp_alerts:
          - exp_labels: { severity: warning, instance: w, osd: "3", host: b, network: public, verdict: unreachable }
            exp_annotations:
              summary: osd.3 is up, but does not answer on the public network
      - { eval_time: 15m, alertname: OsdNetBadPath }
      - { eval_time: 5m, alertname: OsdNetHostUnreachable }
      - eval_time: 15m
        alertname: OsdNetHostUnreachable
        exp_alerts:
          - exp_labels: { severity: warning, instance: w, host: b, network: public }
            exp_annotations:
              summary: No OSD of b answers on the public network

  - name: a watch without monitors, and a peer that two OSDs miss
    interval: 1m
    input_series:
      - series: osd_net_watch_monitor_up{instance="w"}
        values: 1 0x20
      - series: osd_net_peer_failing{osd="1",peer="3",network="cluster"}
        values: 1x20
      - series: osd_net_peer_failing{osd="2",peer="3",network="cluster"}
        values: 1x20
      - series: osd_net_peer_failing{osd="2",peer="3",network="public"}
        values: 0x20
    alert_rule_test:
      - { eval_time: 5m, alertname: OsdNetWatchHasNoMonitor }
      - eval_time: 15m
        alertname: OsdNetWatchHasNoMonitor
        exp_alerts:
          - exp_labels: { severity: warning, instance: w }
            exp_annotations:
              summary: The watch on w reaches no monitor, so its verdicts may be out of date
      - eval_time: 5m
        alertname: OsdNetPeerFailing
        exp_alerts:
          - exp_labels: { severity: warning, peer: "3", network: cluster }
            exp_annotations:
              summary: osd.3 answers no heartbeats on the cluster network
              description: "OSDs that miss it: 2."
