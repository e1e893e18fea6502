//! A batch system's pools and machines, as users see and change them.

use super::*;

#[tokio::test]
async fn pools_and_machines_come_from_the_last_sample() {
    let directory = tempdir().unwrap();
    let site = Site::unsampled(directory.path()).await;
    let server = &site.server;
    assert_eq!(
        server.send("GET", "/v1/hpc/hpc/nodes", "").await.status,
        503
    );
    assert_eq!(
        server.send("GET", "/v1/hpc/other/nodes", "").await.status,
        404
    );
    assert_eq!(server.get("/v1/hpc").await[0]["SampleTime"], Value::Null);

    site.sample(inventory()).await;
    let index = site.store.state().indexes().nodes;
    site.sample(inventory()).await;
    assert_eq!(site.store.state().indexes().nodes, index);

    server.register(job_in("short", "j")).await;
    site.submit().await;
    let figures = |pool: &Value| {
        let keys = [
            "Nodes",
            "NodesInService",
            "Slots",
            "SlotsUsed",
            "Queued",
            "OthersQueued",
        ];
        keys.map(|key| pool[key].as_u64().unwrap())
    };
    let pools = server.get("/v1/hpc").await[0]["Pools"].clone();
    let expected = [[3, 2, 8, 2, 0, 1], [1, 1, 2, 0, 0, 0], [3, 2, 8, 2, 1, 1]];
    assert_eq!([0, 1, 2].map(|it| figures(&pools[it])), expected);
    assert_eq!(server.get("/v1/hpc/hpc/jobs").await[0]["ID"], "7");

    for (path, expected) in [
        ("/v1/nodes", &["c1", "c2", "c3"][..]),
        ("/v1/node/pool/hpc-gpu/nodes", &["c1"]),
        ("/v1/node/pool/short/nodes", &["c1", "c2", "c3"]),
        ("/v1/node/pool/all/nodes", &[]),
    ] {
        assert_eq!(column(&server.get(path).await, "Name"), expected);
    }
    let down = site.machine("c3").await;
    assert_eq!(
        server.get(&format!("/v1/node/{down}")).await["Status"],
        "down"
    );

    let deletion = server.send("DELETE", "/v1/node/pool/short", "").await;
    assert!(deletion.text.contains("comes from the batch system"));
    assert_eq!(server.get("/v1/nodes/cheapest").await, json!([]));

    // The machine that is in both partitions counts once.
    let state = site.store.state();
    let capacity: Size = state.partitions().map(|(_, it)| it.capacity).sum();
    assert_eq!((capacity.cpus, capacity.gpus), (8, 2));
}

#[tokio::test]
async fn an_excluded_machine_stays_so_and_nothing_else_can_be_done_to_one() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let path = format!("/v1/node/{}", site.machine("c1").await);
    let eligibility = format!("{path}/eligibility");
    site.server
        .put(&eligibility, json!({"Eligibility": "ineligible"}))
        .await;
    for (action, body, expected) in [
        (
            "device",
            json!({"ID": "0", "Disabled": true}),
            "no switch for a single one",
        ),
        ("drain", json!({"DrainSpec": {}}), "belongs to Slurm"),
        ("purge", json!({}), "belongs to Slurm"),
    ] {
        let answer = site
            .server
            .send("PUT", &format!("{path}/{action}"), body)
            .await;
        assert!(
            answer.status == 400 && answer.text.contains(expected),
            "{}",
            answer.text
        );
    }
    let installation = site.store.system().installation.clone();
    site.server.shutdown().await;

    let site = Site::start(directory.path()).await;
    assert_eq!(site.store.system().installation, installation);
    assert_eq!(site.store.system().excluded, ["c1".to_owned()].into());
    assert_eq!(
        site.server.get(&path).await["SchedulingEligibility"],
        "ineligible"
    );
    site.server
        .put(&eligibility, json!({"Eligibility": "eligible"}))
        .await;
    assert!(site.store.system().excluded.is_empty());
}

#[tokio::test]
async fn pools_go_with_their_partition_or_their_block_and_cannot_take_a_name() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    site.server.register(job_in("hpc-gpu", "j")).await;
    let record = site.submit().await;

    let mut taken = inventory();
    taken.pools[2].name = "default".into();
    let refused = site.store.announce(&taken).await;
    assert!(
        matches!(refused, Err(CommitError::Refused(why)) if why.to_string().contains("own nodes"))
    );

    let mut fewer = inventory();
    fewer.pools.truncate(1);
    site.sample(fewer).await;
    let names =
        async |server: &Server| column(&server.get("/v1/node/pools").await, "Name").join(" ");
    assert_eq!(names(&site.server).await, "all default hpc-cpu hpc-gpu");
    assert_eq!(site.store.due(&record), Due::Follow);
    site.advance(&record, Phase::Ended, None).await;
    assert_eq!(site.server.get("/v1/job/j").await["Status"], "dead");
    site.server.shutdown().await;

    let server = Server::start(config(directory.path())).await;
    until(async || !names(&server).await.contains("hpc-cpu")).await;
    assert_eq!(server.get("/v1/nodes").await, json!([]));
}
