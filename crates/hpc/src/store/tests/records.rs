//! From admission to clean-up.

use super::*;

#[tokio::test]
async fn a_record_is_opened_once_shown_and_kept_until_its_job_is_purged() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    site.server.register(job_in("hpc-cpu", "j")).await;
    let record = site.submit().await;
    assert!(site.store.open(record.clone()).await.is_err());
    // A writer that has not heard of the job's id does not erase it.
    let behind = Dispatch {
        job_id: None,
        ..record.clone()
    };
    site.advance(&behind, Phase::Queued, None).await;
    let backup = site
        .server
        .open("GET", "/v1/operator/snapshot", String::new())
        .await;
    let backup = to_bytes(backup.into_body(), usize::MAX).await.unwrap();

    let directory = tempdir().unwrap();
    let site = Site::unsampled(directory.path()).await;
    let mut next_term = site.fake.store.subscribe();
    let restore = Request::put("/v1/operator/snapshot").body(Body::from(backup));
    let restoring = site.server.router().oneshot(restore.unwrap());
    assert_eq!(restoring.await.unwrap().status(), 200);
    timeout(PATIENCE, next_term.changed())
        .await
        .unwrap()
        .unwrap();
    let deposed = site.store.commit(Changes::default()).await;
    assert!(matches!(deposed, Err(CommitError::NotLeader)));
    let store = next_term.borrow().clone().unwrap();
    let site = Site { store, ..site };

    assert_eq!(site.store.records(), [Arc::new(record.clone())]);
    assert!(site.store.admitted().is_empty());
    let shown = site
        .server
        .get(&format!("/v1/allocation/{}", record.id))
        .await;
    assert_eq!(
        (&shown["BatchJob"]["ID"], &shown["NodeName"]),
        (&json!("12"), &json!("hpc-cpu"))
    );
    let why = async || site.server.get("/v1/job/j/why").await["Reason"].to_string();
    assert!(why().await.contains("wait to hear"));
    site.store.recover(Vec::new()).await.unwrap();
    until(async || why().await.contains("queued as job 12: Resources")).await;

    site.server.send("DELETE", "/v1/job/j", "").await.json();
    site.until_due(&record, Due::Cancel { kill: false }).await;
    site.advance(&record, Phase::Ended, None).await;
    site.until_due(&record, Due::Keep).await;
    site.server
        .send("DELETE", "/v1/job/j?purge=true", "")
        .await
        .json();
    site.until_due(&record, Due::CleanUp).await;
    site.server.put("/v1/system/gc", Value::Null).await;
    assert_eq!(site.server.get("/v1/allocations").await, json!([]));
    site.until_due(&record, Due::CleanUp).await;
    let closed = Changes {
        closed: vec![record.id],
        ..Changes::default()
    };
    site.store.commit(closed).await.unwrap();
    assert!(site.store.records().is_empty());
}

#[tokio::test]
async fn the_server_ends_what_has_no_record() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let until_status = async |id, status: &str| {
        let path = format!("/v1/allocation/{id}");
        until(async || site.server.get(&path).await["ClientStatus"] == status).await;
    };
    site.server.register(job_in("hpc-cpu", "early")).await;
    let unopened = site.admitted(1).await[0].record("ann".into(), "/jobs/x".into());
    site.server.send("DELETE", "/v1/job/early", "").await.json();
    until_status(unopened.id, "complete").await;
    assert!(site.store.open(unopened).await.is_err());

    site.server.register(job_in("hpc-cpu", "orphan")).await;
    let record = site
        .advance(&site.submit().await, Phase::Running, None)
        .await;
    let closed = Changes {
        closed: vec![record.id],
        ..Changes::default()
    };
    site.store.commit(closed).await.unwrap();
    assert!(site.store.admitted().is_empty());
    until_status(record.id, "failed").await;
}

#[tokio::test]
async fn a_preempted_gang_comes_back_whole_with_its_data() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let gang = with(job_in("hpc-gpu", "j"), "/Gang", json!({}));
    let gang = with(gang, "/TaskGroups/0/Count", 2.into());
    let gang = with(
        gang,
        "/TaskGroups/0/ReschedulePolicy",
        json!({"Attempts": 0}),
    );
    site.server.register(gang).await;
    let first = site.submit().await;
    site.advance(&first, Phase::Running, Some(Interruption::Preempted))
        .await;
    until(async || site.store.state().allocations().range(..).count() == 4).await;
    // It has its time to write a checkpoint, during which the next start waits.
    assert_eq!(site.store.due(&first), Due::Follow);
    assert!(site.store.admitted().is_empty());

    site.advance(&first, Phase::Ended, None).await;
    let second = site.admitted(1).await.remove(0);
    site.server.put("/v1/system/gc", Value::Null).await;
    assert_eq!(second.allocations.len(), 2);
    for (rank, heir) in second.allocations.iter().enumerate() {
        assert_eq!(heir.index() as usize, rank);
        let (holder, record) = site.store.inheritance(heir).unwrap();
        assert_eq!(holder, first.allocations[rank]);
        assert_eq!(site.store.due(&record), Due::Keep);
    }
    site.advance(&site.submit().await, Phase::Running, None)
        .await;
    site.server.put("/v1/system/gc", Value::Null).await;
    site.until_due(&first, Due::CleanUp).await;
}

#[tokio::test]
async fn priority_and_move_reorder_what_is_admitted_or_queued() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    site.server.register(job_in("hpc-cpu", "a")).await;
    let queued = site.submit().await;
    for id in ["b", "c"] {
        site.server.register(job_in("hpc-cpu", id)).await;
    }
    let order = async || {
        let units = site.admitted(2).await.into_iter();
        let mut jobs: Vec<_> = units.map(|it| it.allocations[0].key().clone()).collect();
        assert!(jobs.is_sorted_by_key(|job| site.store.precedence(job)));
        jobs.push(queued.job.clone());
        jobs.sort_by_key(|job| site.store.precedence(job));
        jobs.iter().map(|job| job.id()).collect::<String>()
    };
    assert_eq!(order().await, "abc");
    site.server
        .put("/v1/job/c/move", json!({"Before": "a"}))
        .await;
    assert_eq!(order().await, "cab");
    site.server
        .put("/v1/job/a/priority", json!({"Priority": 10}))
        .await;
    assert_eq!(order().await, "cba");
}

#[tokio::test]
async fn queued_work_is_withdrawn_only_for_room_and_runs_there_only_after_its_end() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let mut records = Vec::new();
    for (id, after) in [
        ("patient", 3_600_000_000_000_i64),
        ("first", 1),
        ("second", 1),
    ] {
        let overflow = json!({"Pool": "default", "After": after});
        let job = with(job_in("hpc-cpu", id), "/Overflow", overflow);
        let job = with(job, "/TaskGroups/0/Tasks/0/Resources", json!({"CPU": 6000}));
        site.server.register(job).await;
        records.push(site.submit().await);
    }
    // It has room for one of them.
    let _node = site.server.join_node().await;
    site.until_due(&records[1], Due::Withdraw).await;
    let stored = site.store.records();
    assert_eq!(stored.iter().filter(|it| it.overdue).count(), 1);

    site.advance(&records[1], Phase::Queued, Some(Interruption::Withdrawn))
        .await;
    site.until_due(&records[1], Due::Cancel { kill: false })
        .await;
    let path = "/v1/job/first/allocations";
    until(async || column(&site.server.get(path).await, "NodeName") == ["hpc-cpu", "n"]).await;
    let state = site.store.state();
    let next = state
        .allocations()
        .get(records[1].id)
        .unwrap()
        .progress()
        .next;
    let next = state.allocations().get(next.unwrap()).unwrap();
    assert_eq!(next.origin().previous, Some(records[1].id));
    assert_eq!(state.pool_of(next), "default");
}

#[tokio::test]
async fn logs_are_read_and_followed_to_their_end() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    site.server.register(job_in("hpc-cpu", "j")).await;
    let id = site.admitted(1).await[0].id();
    let route = |route: &str, query: &str| format!("/v1/client/fs/{route}/{id}?{query}");
    let logs = |query: &str| route("logs", &format!("task=t&type=stdout&{query}"));
    let get = async |path: String| site.server.send("GET", &path, "").await;
    assert_eq!(get(logs("")).await.status, 404);
    let following = site
        .server
        .open("GET", &logs("follow=true&plain=true"), String::new())
        .await;
    let mut following = following.into_body().into_data_stream();

    let record = site
        .advance(&site.submit().await, Phase::Running, None)
        .await;
    site.fake
        .files
        .lock()
        .unwrap()
        .insert(LOG.into(), b"one\n".into());
    assert_eq!(following.next().await.unwrap().unwrap(), "one\n");
    site.fake
        .files
        .lock()
        .unwrap()
        .insert(LOG.into(), b"one\ntwo\nthree\n".into());
    site.advance(&record, Phase::Ended, None).await;
    let rest = timeout(PATIENCE, following.map(Result::unwrap).collect::<Vec<_>>());
    assert_eq!(rest.await.unwrap().concat(), b"two\nthree\n");

    assert_eq!(
        get(logs("plain=true&origin=end&offset=6")).await.text,
        "three\n"
    );
    let frame = json!({"Data": "ZWUK", "File": LOG, "Offset": 14});
    assert_eq!(get(logs("offset=11")).await.json(), frame);
    let file = "path=/t/../alloc/logs/t.stdout.0";
    assert_eq!(
        get(route("readat", &format!("{file}&offset=4&limit=5")))
            .await
            .text,
        "two\nt"
    );
    assert_eq!(get(route("stat", file)).await.json()["Size"], 14);
    assert_eq!(
        get(route("ls", "path=alloc/logs")).await.json()[0]["Name"],
        "t.stdout.0"
    );
    for (path, status) in [
        (route("cat", "path=missing"), 404),
        (route("cat", "path=alloc/../../other"), 403),
        (route("cat", "path=t/./secrets/token"), 403),
        (route("logs", "task=../x&type=stdout"), 400),
        (format!("/v1/client/allocation/{id}/stats"), 400),
    ] {
        assert_eq!(get(path.clone()).await.status, status, "{path}");
    }
}

#[tokio::test]
async fn work_that_is_lost_again_and_again_fails() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let never = json!({"Attempts": 0});
    let job = with(
        job_in("hpc-cpu", "j"),
        "/TaskGroups/0/ReschedulePolicy",
        never,
    );
    site.server.register(job).await;
    for _ in 0..4 {
        site.advance(&site.submit().await, Phase::Ended, Some(Interruption::Lost))
            .await;
    }
    until(async || site.server.get("/v1/job/j").await["Status"] == "dead").await;
    let allocations = site.server.get("/v1/job/j/allocations").await;
    assert_eq!(
        column(&allocations, "ClientStatus"),
        ["failed", "lost", "lost", "lost"]
    );
}
