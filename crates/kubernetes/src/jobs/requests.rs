//! Each thing that is asked of Kubernetes about a job's pods. All may be repeated.

use muster_model::dispatch::{Dispatch, Phase};
use serde_json::{Value, json};

use super::manifest::{self, Manifest};
use super::pod::JobPod;
use crate::api::{Api, ApiError};
use crate::job_pods;
use crate::objects::Pod;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PodRef {
    pub(super) name: String,
    pub(super) uid: String,
}

impl From<&JobPod> for PodRef {
    fn from(pod: &JobPod) -> Self {
        Self {
            name: pod.name.clone(),
            uid: pod.uid.clone(),
        }
    }
}

/// A text after the pod is the version that the request holds for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Request {
    LiftGate(PodRef),
    SetPriority(PodRef, i32),
    Introduce {
        addresses: Vec<String>,
        owner: PodRef,
        untold: Vec<PodRef>,
    },
    /// With the verdict, if there is one.
    Stop(PodRef, String, Option<String>),
    Delete(PodRef),
    DeleteUnchanged(PodRef, String),
    /// Deletes the Secret of a pod that has ended, and all of the dispatch's once that has.
    DeleteSecrets(PodRef),
    /// Removes the finalizer.
    Release(PodRef),
    /// Finds out whether a pod that the watch does not show is gone.
    Inquire(PodRef),
    /// Deletes all the dispatch's pods and Secrets.
    Clear,
}

/// What has been learnt.
pub(super) enum Answer {
    Nothing,
    /// With the pod's uid.
    Gone(String),
    Cleared,
}

/// The API server, for one namespace.
pub(super) struct Namespace<'a> {
    api: &'a Api,
    path: String,
}

impl<'a> Namespace<'a> {
    pub(super) fn new(api: &'a Api, name: &str) -> Self {
        Self {
            api,
            path: format!("/api/v1/namespaces/{name}"),
        }
    }

    fn pod(&self, name: &str) -> String {
        format!("{}/pods/{name}", self.path)
    }

    /// Returns the uid of the pod, which an earlier attempt may have made.
    pub(super) async fn create(
        &self,
        Manifest { pod, secret }: Manifest,
    ) -> Result<String, ApiError> {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        let stored: Pod = match self.api.create(&format!("{}/pods", self.path), &pod).await {
            // A ResourceQuota refuses a pod before its name is found to be taken.
            Err(error) if matches!(error.code(), Some(403 | 409)) => {
                let found = self.api.get::<Pod>(&self.pod(name)).await.ok();
                found
                    .filter(|pod| pod.metadata.deletion_timestamp.is_none())
                    .ok_or(error)?
            }
            other => other?,
        };
        let owner = PodRef {
            name: name.into(),
            uid: stored.metadata.uid,
        };
        self.put_secret(secret, &owner).await?;
        Ok(owner.uid)
    }

    pub(super) async fn put_secret(
        &self,
        mut secret: Value,
        owner: &PodRef,
    ) -> Result<(), ApiError> {
        secret["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Pod", "name": owner.name, "uid": owner.uid}]);
        let (all, name) = (
            format!("{}/secrets", self.path),
            secret["metadata"]["name"].as_str().unwrap_or_default(),
        );
        match self.api.post(&all, &secret).await {
            // A ResourceQuota refuses a Secret before its name is found to be taken.
            Err(error) if matches!(error.code(), Some(403 | 409)) => self
                .api
                .put(&format!("{all}/{name}"), &secret)
                .await
                .map_err(|_| error),
            other => other,
        }
    }

    async fn patch(&self, pod: &PodRef, mut patch: Value) -> Result<(), ApiError> {
        patch["metadata"]["uid"] = pod.uid.as_str().into();
        self.api.patch(&self.pod(&pod.name), &patch).await
    }

    async fn annotate(&self, pod: &PodRef, key: &str, value: String) -> Result<(), ApiError> {
        self.patch(pod, json!({"metadata": {"annotations": {key: value}}}))
            .await
    }

    async fn delete(&self, pod: &PodRef) -> Result<(), ApiError> {
        let options = json!({"preconditions": {"uid": pod.uid}});
        self.api.delete(&self.pod(&pod.name), &options).await
    }

    async fn delete_with_verdict(
        &self,
        pod: &PodRef,
        verdict: Option<String>,
    ) -> Result<(), ApiError> {
        if let Some(verdict) = verdict {
            self.annotate(pod, job_pods::VERDICT, verdict).await?;
        }
        self.delete(pod).await
    }

    pub(super) async fn carry_out(
        &self,
        request: Request,
        record: Option<&Dispatch>,
    ) -> Result<Answer, ApiError> {
        let done = match (request, record) {
            (Request::LiftGate(pod), _) => {
                self.patch(&pod, json!({"spec": {"schedulingGates": [{"name": job_pods::GATE, "$patch": "delete"}]}})).await
            }
            (Request::SetPriority(pod, priority), _) => self.annotate(&pod, job_pods::PRIORITY, priority.to_string()).await,
            (Request::Introduce { addresses, owner, untold }, Some(record)) => {
                let addresses: Vec<_> = addresses.iter().map(String::as_str).collect();
                self.put_secret(manifest::peers_secret(record, &addresses), &owner).await?;
                // A change to a pod has its kubelet try at once, and not after its back-off.
                for pod in &untold {
                    self.annotate(pod, job_pods::HAS_PEERS, "true".into()).await?;
                }
                Ok(())
            }
            (Request::Stop(pod, version, verdict), _) => {
                let mut patch = json!({"metadata": {"resourceVersion": version}, "spec": {"activeDeadlineSeconds": 1}});
                if let Some(verdict) = &verdict {
                    patch["metadata"]["annotations"] = json!({job_pods::VERDICT: verdict});
                }
                match self.patch(&pod, patch).await {
                    // A pod with a deadline counts towards a ResourceQuota with the scope `Terminating`, which may be full.
                    Err(error) if error.code() == Some(403) => self.delete_with_verdict(&pod, verdict).await,
                    other => other,
                }
            }
            (Request::DeleteSecrets(pod), record) => {
                let selector = match record.filter(|record| record.phase == Phase::Ended) {
                    Some(record) => selector_of(record),
                    None => format!("fieldSelector=metadata.name%3D{}", pod.name),
                };
                self.api.delete(&format!("{}/secrets?{selector}", self.path), &json!({})).await
            }
            (Request::Delete(pod), _) => self.delete(&pod).await,
            (Request::DeleteUnchanged(pod, version), _) => {
                let options = json!({"preconditions": {"uid": pod.uid, "resourceVersion": version}});
                self.api.delete(&self.pod(&pod.name), &options).await
            }
            (Request::Release(pod), _) => {
                self.patch(&pod, json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [job_pods::FINALIZER]}})).await
            }
            (Request::Inquire(pod), _) => match self.api.get::<Pod>(&self.pod(&pod.name)).await {
                Ok(found) if found.metadata.uid == pod.uid => Ok(()),
                Err(error) if error.code() != Some(404) => Err(error),
                _ => return Ok(Answer::Gone(pod.uid)),
            },
            (Request::Clear, Some(record)) => return self.clear(record).await.map(|()| Answer::Cleared),
            (Request::Introduce { .. } | Request::Clear, None) => Ok(()),
        };
        match done {
            // The pod has changed or gone, as its watch will say.
            Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(Answer::Nothing),
            other => other.map(|()| Answer::Nothing),
        }
    }

    async fn clear(&self, record: &Dispatch) -> Result<(), ApiError> {
        let selector = selector_of(record);
        for kind in ["pods", "secrets"] {
            self.api
                .delete(&format!("{}/{kind}?{selector}", self.path), &json!({}))
                .await?;
        }
        Ok(())
    }
}

fn selector_of(record: &Dispatch) -> String {
    format!("labelSelector={}%3D{}", job_pods::DISPATCH, record.id)
}
