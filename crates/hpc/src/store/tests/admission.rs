//! Which pool a job gets, and what is refused there.

use super::*;

#[tokio::test]
async fn a_systems_name_stands_for_one_of_its_defaults_or_the_namespaces() {
    let directory = tempdir().unwrap();
    let site = Site::start(directory.path()).await;
    let server = &site.server;
    let lab = json!({"Name": "lab", "NodePoolConfiguration": {"Default": "short"}});
    server.put("/v1/namespace", lab).await;
    let gpu = || json!({"Name": "nvidia/gpu"});
    for (namespace, job, expected) in [
        ("default", job_in("hpc", "j"), "hpc-cpu"),
        ("default", with_gpu(job_in("hpc", "j"), gpu()), "hpc-gpu"),
        ("default", job("j"), "default"),
        ("lab", job("j"), "short"),
        ("lab", with_gpu(job_in("hpc", "j"), gpu()), "short"),
        ("lab", job_in("hpc-gpu", "j"), "hpc-gpu"),
        ("lab", job_in("default", "j"), "default"),
    ] {
        server
            .register(with(job, "/Namespace", namespace.into()))
            .await;
        let stored = server
            .get(&format!("/v1/job/j?namespace={namespace}"))
            .await;
        assert_eq!(stored["NodePool"], expected);
    }
    let meta = json!({"muster_overflow_pool": "hpc", "muster_overflow_after": "1s"});
    server.register(with(job("spill"), "/Meta", meta)).await;
    let overflow = json!({"Pool": "hpc-cpu", "After": 1_000_000_000});
    assert_eq!(server.get("/v1/job/spill").await["Overflow"], overflow);

    let limited = json!({"Name": "lab", "NodePoolConfiguration": {"Denied": ["short"]}});
    let answer = server.send("PUT", "/v1/namespace", limited).await;
    assert!(
        answer.text.contains("NodePoolConfiguration.Denied"),
        "{}",
        answer.text
    );
}

#[tokio::test]
async fn what_cannot_work_is_refused_by_name_and_changes_nothing() {
    let directory = tempdir().unwrap();
    let site = Site::unsampled(directory.path()).await;
    assert!(
        site.refusal(job_in("hpc", "j"))
            .await
            .contains("\"hpc\" is not ready")
    );
    site.sample(inventory()).await;

    let there = |pointer, value| with(job_in("hpc-cpu", "j"), pointer, value);
    let overflowing = |pool: &str| with(job("j"), "/Overflow", json!({"Pool": pool}));
    let rack = || json!([{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "a"}]);
    let device = |device| with_gpu(job_in("hpc-gpu", "j"), device);
    for (job, expected) in [
        (job_in("hpc-huge", "j"), "are hpc-cpu, hpc-gpu, short"),
        (there("/Type", "service".into()), "type must be \"batch\""),
        (there("/Revocable", true.into()), "revocable cannot"),
        (
            there("/Gang", json!({"Within": "${meta.rack}"})),
            "gang.within",
        ),
        (
            there("/TaskGroups/0/Constraints", rack()),
            "group \"g\": constraint ${meta.rack} = a",
        ),
        (
            device(json!({"Name": "nvidia/gpu", "Fraction": 0.5})),
            "fraction cannot",
        ),
        (
            device(json!({"Name": "fpga"})),
            "device \"fpga\": only GPUs",
        ),
        (
            there("/HPC", json!({"Options": ["--wrap"]})),
            "Slurm pool \"hpc-cpu\": --wrap is",
        ),
        (
            there("/Meta", json!({"muster_hpc_options": "-A x\r\n --wrap"})),
            "--wrap is",
        ),
        (
            there("/HPC", json!({"Options": ["-A\nx"]})),
            "control character",
        ),
        (there("/HPC", json!({"Weight": 0})), "weight"),
        (
            there("/Meta", json!({"muster_hpc_max_slots": "many"})),
            "muster_hpc_max_slots must",
        ),
        (
            there("/Meta", json!({"muster_overflow_after": "5m"})),
            "Missing pool",
        ),
        (overflowing("nowhere"), "no node pool \"nowhere\""),
        (overflowing("default"), "another than the job's"),
        (
            with(overflowing("short"), "/Constraints", rack()),
            "pool \"short\": constraint",
        ),
        (
            with(overflowing("short"), "/Type", "service".into()),
            "only batch jobs can overflow",
        ),
    ] {
        let said = site.refusal(job).await;
        assert!(said.contains(expected), "{expected:?} is not in: {said}");
    }
    assert_eq!(site.server.get("/v1/jobs").await, json!([]));

    let linux = json!([{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "linux"}]);
    let portable = with(there("/Constraints", linux), "/Datacenters", json!(["dc1"]));
    let warnings = site.server.register(portable).await["Warnings"].to_string();
    assert!(
        warnings.contains("1 warning") && warnings.contains("datacenters"),
        "{warnings}"
    );
    site.admitted(1).await;
}

#[tokio::test]
async fn nobody_gets_work_run_as_another_user() {
    const ROOT: &str = "00000000-0000-0000-0000-00000000beef";
    let directory = tempdir().unwrap();
    let mut config = config(directory.path());
    config.acl.enabled = true;
    let site = Site::with_config(config).await;
    site.sample(inventory()).await;
    site.server
        .put("/v1/acl/bootstrap", json!({"BootstrapSecret": ROOT}))
        .await;
    let ask = async |token: &str, method: &str, path: &str, body: Value| {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(TOKEN_HEADER, token);
        let request = request.body(Body::from(body.to_string())).unwrap();
        let answer = site.server.router().oneshot(request).await.unwrap();
        let (status, text) = (
            answer.status(),
            to_bytes(answer.into_body(), usize::MAX).await,
        );
        (status, String::from_utf8(text.unwrap().into()).unwrap())
    };
    let policy = json!({"Name": "p", "Rules": "namespace \"default\" { policy = \"write\" }"});
    assert_eq!(ask(ROOT, "PUT", "/v1/acl/policy/p", policy).await.0, 200);
    let token = async |name: &str| {
        let terms = json!({"Name": name, "Type": "client", "Policies": ["p"]});
        let made: Value = ask(ROOT, "PUT", "/v1/acl/token", terms)
            .await
            .1
            .parse()
            .unwrap();
        made["SecretID"].as_str().unwrap().to_owned()
    };
    let (ann, bob) = (token("ann").await, token("bob").await);
    assert_eq!(ask(&ann, "GET", "/v1/hpc", Value::Null).await.0, 403);

    let submit = async |token: &str, by: &str| {
        let job = with(job_in("hpc-cpu", "j"), "/Meta", json!({"by": by}));
        ask(token, "PUT", "/v1/jobs", json!({"Job": job})).await
    };
    let stop = async || assert_eq!(ask(ROOT, "DELETE", "/v1/job/j", Value::Null).await.0, 200);
    assert_eq!(submit(&bob, "bob").await.0, 200);
    stop().await;
    assert_eq!(submit(&ann, "ann").await.0, 200);
    assert!(submit(&bob, "bob").await.1.contains("Unix user of \"ann\""));
    stop().await;
    let to_bobs = json!({"JobID": "j", "JobVersion": 0});
    let (_, refusal) = ask(&bob, "PUT", "/v1/job/j/revert", to_bobs).await;
    assert!(refusal.contains("Unix user of \"ann\""), "{refusal}");
}
